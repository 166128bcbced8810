"""Saving and loading checkpoints."""

import os
from http.client import HTTPException
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from ..modeling.backbone.timm_layout import resnet_weights
from ..modeling.base import CaptionModel
from ..modeling.stored_language import check_head_shapes, fit_to_language, heads_file
from ..text.language import STATE_KEY
from ..utils import hub
from ..utils.files import write_whole
from ..utils.reading import local_path
from ..utils.stored import (
    CHECKPOINT_VERSION,
    NOTES_KEY,
    check_has_content,
    read_pickle,
    read_stored,
    weights_file,
)
from .origin import provenance


class CaptionCheckpointer(DetectionCheckpointer):
    """Detectron2's checkpointer, which here also stores the config and the weights' history.

    Beside Detectron2's files it loads exported models, and a backbone from `hf://owner/name` or
    from a `.safetensors` file. No file runs code while it loads.
    """

    def __init__(
        self, model: nn.Module, save_dir: str = "", *, cfg: CfgNode | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model, save_dir, **kwargs)
        self._cfg = cfg
        self._match_names = False
        self._skip_heads = False
        self._source = ""
        # What checkpoints say of their past; see `origin.provenance`.
        self.provenance: dict[str, Any] = {}
        # The model's keys that the last load left as they were.
        self.unloaded: list[str] = [key for key in self.model.state_dict() if key != "_extra_state"]

    def save(self, name: str, *, resume_from: bool = True, **kwargs: Any) -> None:
        """Write `name`.pth whole or not at all. With `resume_from`, it becomes the last one."""
        if not self.save_dir or not self.save_to_disk:
            return
        data = {key: part.state_dict() for key, part in self.checkpointables.items()} | kwargs
        data["model"] = self.model.state_dict()
        config = None if self._cfg is None else self._cfg.dump()
        if config and isinstance(self.model, CaptionModel):  # the entry below says it all
            data["model"]._metadata["caption_branch"].pop(NOTES_KEY)
        data["detcap"] = {"version": CHECKPOINT_VERSION, "config": config, **self.provenance}
        path = os.path.join(self.save_dir, f"{name}.pth")
        self.logger.info("Saving checkpoint to %s", path)
        try:
            with write_whole(path) as file:
                torch.save(data, file)
            if resume_from:
                self.tag_last_checkpoint(f"{name}.pth")
        except (OSError, RuntimeError) as error:  # the second is how PyTorch reports a full disk
            raise OSError(
                f"cannot save {path}: {error.__context__ or error}. Earlier checkpoints are whole; "
                "make room on the disk, and continue with --resume."
            ) from error

    def stored_best(self, name: str) -> tuple[float | None, int]:
        """The score saved with `name`.pth, if any, and the steps after which it was reached."""
        path = os.path.join(self.save_dir, f"{name}.pth")
        stored = read_stored(path) if os.path.isfile(path) else {}
        return stored.get("score"), stored.get("iteration", -1) + 1

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        with write_whole(os.path.join(self.save_dir, "last_checkpoint")) as file:
            file.write(last_filename_basename.encode())

    def load(self, path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Release 0.6 of Detectron2 does not know this query, so it is never handed on.
        self._match_names = (path or "").endswith("?matching_heuristics=True")
        self._source = f"MODEL.WEIGHTS {path}"
        path = reference = weights_file(path or "")
        if path and path.startswith(hub.PREFIX):
            path = os.path.join(hub.download(path), hub.WEIGHTS)
        elif path:
            try:
                path = local_path(path)
            except (OSError, HTTPException) as error:
                raise OSError(
                    f"cannot fetch MODEL.WEIGHTS {path}: {error}. Download the file and set "
                    "MODEL.WEIGHTS to its path."
                ) from error
            if not os.path.exists(path):
                raise FileNotFoundError(f"MODEL.WEIGHTS {path} does not exist")
            check_has_content(path)
        if self._cfg is not None:
            self.provenance = provenance(self._cfg, reference)
            self._skip_heads = heads_file(self._cfg, reference) != reference
        return super().load(path, *args, **kwargs)

    def _load_file(self, filename: str) -> dict[str, Any]:
        if stored := read_stored(filename, mapped=False):
            return stored
        if filename.endswith(".safetensors"):
            return {"model": resnet_weights(filename, getattr(self.model, "detector", self.model))}
        data = read_pickle(filename)
        if "model" in data and "__author__" in data:
            return data
        blobs = {k: x for k, x in data.get("blobs", data).items() if not k.endswith("_momentum")}
        return {"model": blobs, "__author__": "Caffe2", "matching_heuristics": True}

    def _load_model(self, checkpoint: dict[str, Any]) -> Any:
        if self._skip_heads:  # they come from MODEL.CAPTION.WEIGHTS
            state = checkpoint["model"]
            for key in [key for key in state if key.startswith("caption")]:
                del state[key]
        if isinstance(self.model, CaptionModel):
            fit_to_language(checkpoint["model"], self.model)
            check_head_shapes(checkpoint["model"], self.model.state_dict(), self._source)
            if STATE_KEY in checkpoint["model"] and "seen" in checkpoint.get("detcap", {}):
                self.model.branch.notes.restore(checkpoint["detcap"])
        if self._match_names:
            checkpoint["matching_heuristics"] = True
        incompatible = super()._load_model(checkpoint)
        # Includes the keys whose shapes did not fit.
        self.unloaded = list(incompatible.missing_keys)
        return incompatible
