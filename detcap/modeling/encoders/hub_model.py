"""Frozen models from the Hugging Face hub, which a checkpoint names but does not hold."""

import functools
import json
import os
from typing import Any

import torch
from torch import Tensor, nn

from ...utils import hub
from ...utils.files import file_digest

# With these in a DETR's config, `transformers` looks its backbone up on the hub, even when offline.
_ASKS_THE_HUB = "backbone_kwargs", "use_timm_backbone"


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
        self.sha256 = _sha256(self.weights, os.stat(self.weights).st_mtime_ns)
        with open(os.path.join(self.folder, "config.json"), encoding="utf-8") as file:
            self.config: dict[str, Any] = json.load(file)
        self._register_state_dict_hook(_leave_weights_out)

    def load_pretrained(self, class_name: str, **options: Any) -> Any:
        """The folder's model as that class of `transformers`, quietly and with no network."""
        import transformers  # takes seconds
        from transformers.utils import logging as their_logging

        model_class = getattr(transformers, class_name)
        config = {key: x for key, x in self.config.items() if key not in _ASKS_THE_HUB}
        level, bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
        their_logging.set_verbosity_error()  # it would report the norms' counters as unused
        their_logging.disable_progress_bar()
        try:
            with torch.random.fork_rng([]):  # so that the heads' start does not depend on it
                model, report = model_class.from_pretrained(
                    self.folder,
                    config=model_class.config_class.from_dict(config),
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


def _leave_weights_out(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        if key != f"{prefix}_extra_state":
            del state[key]


@functools.cache
def _sha256(path: str, modified: int) -> str:
    if (digest := file_digest(path)) is None:
        raise OSError(f"cannot read {path}")
    return digest
