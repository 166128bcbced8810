"""The part of `CaptionBranch` that loads and saves."""

from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.layers import ShapeSpec
from torch import nn

from ..utils.files import StrPath
from ..utils.stored import NOTES_KEY
from .stored_heads import StoredHeads, save_heads
from .stored_language import has_heads
from .stored_notes import Notes, write_notes


class Pretrained(nn.Module):
    """Gives a branch `from_pretrained` and `save_pretrained`, and its state dict the notes."""

    notes: Notes

    def __init__(self) -> None:
        super().__init__()
        self._register_state_dict_hook(write_notes)

    @classmethod
    def from_pretrained(
        cls,
        path: StrPath,
        input_shape: dict[str, ShapeSpec] | None = None,
        class_names: Sequence[str] | None = None,
        *,
        like: Mapping[str, str | None] | None = None,
        synonyms: StrPath = "",
        **arguments: Any,
    ) -> Any:
        """Trained heads, on the CPU and in training mode like any new module.

        Args:
            path: "layout", a checkpoint, an export, a saved folder, or `hf://owner/name`.
            input_shape: your feature maps. Heads that read none get layers that start at zero.
            class_names: your detector's. Each starts from the nearest that the heads know.
            like: for some of those, the known class to start from; None for the mean of all.
            synonyms: a file with their other names, one class a line.
            arguments: `sentences`, captions whose words join the vocabulary; `heads`, the names
                of those to keep; and `in_feature` or any later argument of the constructor.
        """
        stored = StoredHeads.read(path)
        if class_names is not None:
            stored = stored.for_classes(cls, class_names, like or {}, synonyms)
        elif like or synonyms:
            raise ValueError("`like` and `synonyms` describe your own classes; pass class_names")
        return stored.build(cls, input_shape, **arguments)

    def save_pretrained(self, folder: StrPath, half: bool = False) -> None:
        """Write the heads and a model card. `half` stores matrices in fp16."""
        save_heads(self, folder, half)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        # `has_heads` raises if they come without their language.
        if has_heads(state, prefix) and NOTES_KEY in metadata:
            self.notes.restore(metadata[NOTES_KEY])
        super()._load_from_state_dict(state, prefix, metadata, *args)
