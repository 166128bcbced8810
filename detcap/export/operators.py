"""Standard operators in place of detcap's own, which an exported graph could not call."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..layers import nms, roi_align  # noqa: F401  (they register the operators)


class StandardOperators(TorchFunctionMode):
    """While it is active, NMS and RoIAlign are torchvision's, which ONNX has too."""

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
