"""Whether the Triton kernels can run."""

import functools
import logging

import torch

logger = logging.getLogger(__name__)


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Tries a kernel, since Triton also needs a C compiler and a recent GPU."""
    if device.type != "cuda":
        return False
    try:
        from .nms_triton import nms_mask_triton

        labels = torch.zeros(1, 2, dtype=torch.long, device=device)
        with torch.cuda.device(device):
            nms_mask_triton(torch.zeros(1, 2, 4, device=device), labels, labels == 0, 0.5)
    except Exception as error:  # Triton's errors have no common base
        logger.warning("Triton cannot run, so slower PyTorch code takes its place: %r", error)
        return False
    return True
