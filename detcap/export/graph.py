"""Tracing a model, from pixels to words, with `torch.export`."""

import operator
import sys
from dataclasses import asdict, replace
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..config import one_of
from ..layers import roi_align
from ..layers.boxes import extents, take
from ..modeling.base import CaptionModel
from ..text.spelling import CLOSED, NO_SPACE
from ..text.tokenizer import CLOSING, POSSESSIVE, UNSPACED, WORDS
from .decoding import TensorDecode

INPUTS = "image", "size"
OUTPUTS = "words", "word_regions", "log_probability", "boxes", "scores", "labels"


class CaptionGraph(nn.Module):
    """A model's detector, one of its heads and that head's search, as a function of one photo.

    Args:
        model: in fp32, on the CPU. It is changed to suit the export.
        cfg: says how photos are resized.
        head: its name, in any case. Default: the first.
    """

    model: CaptionModel

    def __init__(self, model: CaptionModel, cfg: CfgNode, head: str | None = None) -> None:
        super().__init__()
        if reason := model.needs_stock(False, model.region_pooler.score_thresh):
            raise ValueError(
                f"{cfg.MODEL.WEIGHTS} cannot be one graph, because {reason}; that takes a Faster "
                "R-CNN or DETR. --format safetensors takes any model"
            )
        names = {name.lower(): name for name in model.caption_heads}
        self._head = names[one_of("head", (head or next(iter(names))).lower(), names)]
        self._reversed = one_of("INPUT.FORMAT", cfg.INPUT.FORMAT, ["RGB", "BGR"]) == "BGR"
        self._limits = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        # Not a child, so that the graph holds only the weights that it reads.
        vars(self)["model"] = model.eval().requires_grad_(False)
        # A graph has no stock path to fall back on, so the final NMS must see every box.
        model.execution.nms_candidates = sys.maxsize
        model.prepare()
        model.inference.refresh()

        branch = model.branch
        ((_, options),) = branch.searches(heads=[self._head])
        request = branch.request_encoder.read({"image": torch.empty(3, 1, 1)})
        self._requests = branch.encode([request], ((self._head, replace(options, n_best=1)),))
        self._decode = TensorDecode(
            model.caption_heads[self._head], model.language, request.read_as, branch.caption_namer
        )

    def forward(self, image: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        """Caption one photo, and return the tensors that `OUTPUTS` names.

        Args:
            image: (H, W, 3) uint8 RGB, resized and padded.
            size: (2,) its height and width before the padding.
        """
        images, sizes = image.permute(2, 0, 1)[None], size[None]
        with _StandardOperators():
            found, ids, _ = self.model.predict(
                images.flip(1) if self._reversed else images, sizes, self._requests
            )
        missing = ids.regions[0] < 0
        boxes, scores, labels = (take(x, ids.regions.clamp(min=0))[0] for x in found[:3])
        mine = tree_map_only(Tensor, operator.itemgetter(0), ids)
        return (
            *self._decode(mine.heads[self._head], labels, mine.named),
            (boxes / extents(sizes)[0]).masked_fill(missing[:, None], 0),
            scores.masked_fill(missing, 0),
            labels.masked_fill(missing, -1),
        )

    def trace(self) -> ExportedProgram:
        """The graph, for images of every padded shape."""
        stride = self.model.stride
        height, width = self.model.padding.shape((200, 280))
        example = torch.zeros(height, width, 3, dtype=torch.uint8), torch.tensor([height, width])
        sides = {0: stride * Dim("rows", min=1), 1: stride * Dim("columns", min=1)}
        return trace(self, example, (sides, None))

    def description(self) -> dict[str, Any]:
        """The content of `vocabulary.json`: how to prepare a photo, and the words."""
        language, padding = self.model.language, self.model.padding
        joining: dict[str, Any]
        if language.spelling:
            fixed = {"no_space": NO_SPACE.pattern, "closed": CLOSED.pattern, "not_last": CLOSING}
            joining = {"version": 2, "spelling": asdict(language.spelling) | fixed}
        else:
            gaps = [f" (?={POSSESSIVE}(?: |$))"]
            if language.lexicon.tokenizer != WORDS:
                gaps.append(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])")
            joining = {"version": 1, "close_up": "|".join(gaps)}
        return {
            **joining,
            "head": self._head,
            "resize": {"shorter": self._limits[0], "longest": self._limits[1]},
            "padding": {"base": padding.base, "step": padding.step},
            "classes": list(language.class_names),
            "words": self._decode.words,
        }


def trace(module: nn.Module, example: tuple[Tensor, ...], shapes: Any) -> ExportedProgram:
    """Export a module, and remove the stack traces and the needless checks of shapes.

    Args:
        module: what to trace.
        example: its inputs.
        shapes: the `dynamic_shapes` of `torch.export.export`.
    """
    # Without this, the graph would hold only for maps of at least two cells a side.
    settings: Any = torch.fx.experimental._config
    with torch.no_grad(), settings.patch(backed_size_oblivious=True):
        program = torch.export.export(
            module,
            example,
            dynamic_shapes=shapes,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    for part in program.graph_module.modules():  # blocks under autocast are graphs of their own
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    for node in list(filter(_is_needless_check, program.graph.nodes)):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program


def _is_needless_check(node: torch.fx.Node) -> bool:
    # PyTorch's shape rules ask whether a side is odd, or 1. The operators work either way.
    if node.target is torch.ops.aten._assert_scalar.default:
        return getattr(node.args[0], "target", None) in (operator.eq, operator.ne)
    return node.target is torch.ops.aten._assert_tensor_metadata.default  # keeps dead work alive


class _StandardOperators(TorchFunctionMode):
    """Swaps detcap's NMS and RoIAlign for torchvision's, which an exported graph can call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _STANDARD.get(func, func)(*args, **(kwargs or {}))


def _nms_mask(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float) -> Tensor:
    rows = []
    for row in range(len(boxes)):
        index = valid[row].nonzero()[:, 0]
        # As in stock Detectron2, each label's boxes are moved clear of the others'.
        apart = torch.where(valid[row, :, None], boxes[row], 0)
        apart = apart + labels[row, :, None] * (apart.max() - apart.min() + 1)
        kept = torch.ops.torchvision.nms(apart[index], -index.float(), threshold)
        rows.append(torch.zeros_like(labels[row]).scatter(0, index[kept], 1))
    return torch.stack(rows) > 0


def _pyramid_pool(*args: Any) -> Tensor:
    return roi_align.pyramid_pool_reference(*args).permute(0, 2, 3, 1)


_STANDARD = {
    torch.ops.detcap.nms_mask.default: _nms_mask,
    torch.ops.detcap.pyramid_pool.default: _pyramid_pool,
}
