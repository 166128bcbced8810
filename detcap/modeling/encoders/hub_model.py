"""Frozen models from the Hugging Face hub, which a checkpoint names but does not hold."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...utils import hub
from ...utils.files import file_digest
from ...utils.store import cached, stamp_of

M = TypeVar("M", bound=nn.Module)
# A smaller file is hashed at each start.
_LARGE_BYTES = 2**24


class HubModel(nn.Module):
    """A downloaded model. Its state dict holds no weights, only their hash.

    Args:
        reference: `hf://owner/name`, or a folder with the model's files.
        key: the config key that names it, for messages.
    """

    def __init__(self, reference: str, key: str) -> None:
        super().__init__()
        self.reference, self._key = reference, key
        self.folder = hub.download(reference, ("config.json", hub.WEIGHTS))
        self.weights = os.path.join(self.folder, hub.WEIGHTS)
        self.sha256 = weights_digest(self.weights)
        self.config = self.read_settings("config.json")
        self._register_state_dict_hook(_leave_weights_out)

    def read_settings(self, name: str) -> dict[str, Any]:
        """A JSON file of the folder, or nothing if it has none."""
        if not os.path.exists(path := os.path.join(self.folder, name)):
            return {}
        with open(path, "rb") as file:
            return json.load(file)

    def read_weights(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose names start so, without that. They are read when they are used."""
        try:
            with safe_open(self.weights, "pt") as file:
                keys: list[str] = file.keys()
                return {k[len(prefix) :]: file.get_tensor(k) for k in keys if k.startswith(prefix)}
        except SafetensorError as error:
            raise ValueError(f"{self.weights} is not a whole safetensors file: {error}") from None

    def load_into(self, build: Callable[[], M], weights: str | Mapping[str, Tensor]) -> M:
        """A new frozen module that has these weights, or the file's with this prefix."""
        with without_initialisation():
            module = build()
        state = self.read_weights(weights) if isinstance(weights, str) else weights
        wanted = module.state_dict()
        for key, own in wanted.items():
            if key not in state or state[key].shape != own.shape:
                raise ValueError(f"{self.weights} lacks {key}, or config.json gives another size")
        module.requires_grad_(False).load_state_dict(
            {key: state[key].float() for key in wanted}, assign=True
        )
        return module.eval()

    def load_pretrained(self, class_name: str, **options: Any) -> Any:
        """The folder's model as that class of `transformers`, quietly and with no network."""
        import transformers  # takes seconds
        from transformers.utils import logging as their_logging

        model_class = getattr(transformers, class_name)
        level, bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
        their_logging.set_verbosity_error()
        their_logging.disable_progress_bar()
        try:
            with torch.random.fork_rng([]):  # so that the heads' start does not depend on it
                model, report = model_class.from_pretrained(
                    self.folder,
                    config=model_class.config_class.from_dict(dict(self.config)),
                    use_safetensors=True,
                    local_files_only=True,
                    token=False,
                    output_loading_info=True,
                    **options,
                )
        finally:
            their_logging.set_verbosity(level)
            if bars:
                their_logging.enable_progress_bar()
        if missing := report["missing_keys"]:
            raise ValueError(f"{self.folder} lacks weights of {class_name}, such as {min(missing)}")
        return model.requires_grad_(False)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(bytes.fromhex(self.sha256)), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if (stored := bytes(state.tolist()).hex()) != self.sha256:
            raise ValueError(
                f"the heads were trained on weights with SHA-256 {stored}, but "
                f"{self.reference} has {self.sha256}; point {self._key} at those"
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, child in self.named_children():
            state.update(child.state_dict(prefix=f"{prefix}{name}."))
        state.setdefault(f"{prefix}_extra_state", self.get_extra_state())
        super()._load_from_state_dict(state, prefix, *args)


def without_initialisation() -> TorchFunctionMode:
    """A context in which new layers stay empty, for weights that are about to be replaced."""
    return _SkipFilling()


class _SkipFilling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _leave_weights_out(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        if key != f"{prefix}_extra_state":
            del state[key]


def weights_digest(path: str) -> str:
    """A file's SHA-256. That of a large one is kept in the store until the file changes."""

    def compute() -> str:
        if (digest := file_digest(path)) is None:
            raise OSError(f"cannot read {path}")
        return digest

    if os.path.getsize(path) < _LARGE_BYTES:
        return compute()
    return cached(lambda: ["sha256", os.path.realpath(path), stamp_of(path)], compute)
