"""Whether the Triton kernels can run."""

import functools
import logging

import torch

logger = logging.getLogger(__name__)

REMEDY = (
    "Triton needs a C compiler, CUDA's headers and ptxas. In a conda environment, install gcc and "
    "cuda-cudart-dev from conda-forge, and activate the environment so that its bin is on PATH."
)


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether Triton's kernels run on this device. On a GPU where they do not, it warns once."""
    if device.type != "cuda":
        return False
    if problem := triton_problem(device):
        logger.warning("Slower PyTorch code stands in, because %s", problem)
    return not problem


def triton_problem(device: torch.device) -> str | None:
    """Why Triton cannot start on a GPU, with the remedy; None if a small kernel ran."""
    try:
        from .nms_triton import nms_mask_triton

        labels = torch.zeros(1, 2, dtype=torch.long, device=device)
        with torch.cuda.device(device):
            nms_mask_triton(torch.zeros(1, 2, 4, device=device), labels, labels == 0, 0.5)
    except torch.OutOfMemoryError:
        raise
    except ImportError as error:
        return f"Triton cannot be imported ({error}). Install the triton that PyTorch asks for."
    except Exception as error:  # Triton's errors have no common base
        return f"Triton cannot start ({type(error).__name__}: {error}). {REMEDY}"
    return None
