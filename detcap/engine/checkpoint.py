"""Saving and loading checkpoints."""

import os
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from . import hub

FORMAT_VERSION = 1


class CaptionCheckpointer(DetectionCheckpointer):
    """Detectron2's checkpointer, which here also stores the config and a format version.

    Beside Detectron2's files it loads a backbone from `hf://owner/name` or a `.safetensors` file.
    """

    def __init__(
        self, model: nn.Module, save_dir: str = "", *, cfg: CfgNode | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model, save_dir, **kwargs)
        self._cfg = cfg
        # The model's keys that the last load left as they were.
        self.unloaded: list[str] = list(self.model.state_dict())

    def save(self, name: str, *, resume_from: bool = True, **kwargs: Any) -> None:
        """Write `name`.pth whole or not at all. With `resume_from`, it becomes the last one."""
        if not self.save_dir or not self.save_to_disk:
            return
        data = {key: part.state_dict() for key, part in self.checkpointables.items()} | kwargs
        data["model"] = self.model.state_dict()
        config = None if self._cfg is None else self._cfg.dump()
        data["detcap"] = {"version": FORMAT_VERSION, "config": config}
        path = os.path.join(self.save_dir, f"{name}.pth")
        self.logger.info("Saving checkpoint to %s", path)
        os.makedirs(self.save_dir, exist_ok=True)
        with open(f"{path}.part", "wb") as file:
            torch.save(data, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.part", path)
        if resume_from:
            self.tag_last_checkpoint(f"{name}.pth")

    def stored_score(self, name: str) -> float | None:
        """The `score` saved with `name`.pth, if there is such a file."""
        path = os.path.join(self.save_dir, f"{name}.pth")
        if not os.path.isfile(path):
            return None
        return torch.load(path, "cpu", weights_only=True, mmap=True).get("score")

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        path = os.path.join(self.save_dir, "last_checkpoint")
        with open(f"{path}.part", "w") as file:
            file.write(last_filename_basename)
        os.replace(f"{path}.part", path)

    def load(self, path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if path and path.startswith(hub.PREFIX):
            path = hub.download(path)
        elif path:
            try:
                found = os.path.isfile(self.path_manager.get_local_path(path))
            except OSError as error:
                raise OSError(
                    f"cannot fetch MODEL.WEIGHTS {path}: {error}. Download the file and set "
                    "MODEL.WEIGHTS to its path."
                ) from error
            if not found:
                raise FileNotFoundError(f"MODEL.WEIGHTS {path} does not exist")
        return super().load(path, *args, **kwargs)

    def _load_file(self, filename: str) -> dict[str, Any]:
        if filename.endswith(".safetensors"):
            return {"model": hub.resnet_weights(filename, self.model)}
        if filename.endswith((".pkl", ".pyth")):
            return super()._load_file(filename)
        data = torch.load(filename, "cpu", weights_only=True)
        if (version := data.get("detcap", {}).get("version", 0)) > FORMAT_VERSION:
            raise ValueError(
                f"{filename} is in checkpoint format {version}, and this detcap reads up to "
                f"{FORMAT_VERSION}; upgrade detcap"
            )
        return data if "model" in data else {"model": data}

    def _load_model(self, checkpoint: dict[str, Any]) -> Any:
        incompatible = super()._load_model(checkpoint)
        # Includes the keys whose shapes did not fit.
        self.unloaded = list(incompatible.missing_keys)
        return incompatible
