"""Whether the Triton kernels can run, and the choice between one and its reference."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

FUSED: list[Callable[..., Any]] = []
"""The functions that are marked `fused`."""

# Box matching and RoIAlign's gradient use atomics that do not compile for Pascal or older cards.
MIN_CAPABILITY = 7, 0

REMEDY = (
    "Triton needs a C compiler, CUDA's headers and ptxas. In a conda environment, install gcc and "
    "cuda-cudart-dev from conda-forge, and activate the environment so that its bin is on PATH."
)


def fused(
    fits: Callable[..., bool] = lambda *_: True, differentiable: bool = False
) -> Callable[[Function], Function]:
    """Mark a function of `x.py` that the one of the same name in `x_triton.py` replaces on a GPU.

    The function takes positional arguments, the first a tensor. Its own body is `__wrapped__`.

    Args:
        fits: whether the kernel suits the arguments' sizes.
        differentiable: whether the kernel may be used where gradients are needed.
    """

    def mark(reference: Function) -> Function:
        @functools.wraps(reference)
        def call(*args: Any) -> Any:
            if not fuses(args[0]):
                return reference(*args)
            tensors = [x for x in args if isinstance(x, Tensor)]
            needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
            unusual = any(x.dtype == torch.float64 or not x.numel() for x in tensors)
            if unusual or (needs_grad and not differentiable) or not fits(*args):
                return reference(*args)
            kernels = importlib.import_module(f"{reference.__module__}_triton")
            with torch.cuda.device_of(args[0]):
                return getattr(kernels, reference.__name__)(*args)

        FUSED.append(call)
        return cast(Function, call)

    return mark


def fuses(x: Tensor) -> bool:
    """Whether work on this tensor goes to Triton's kernels. An export never holds one."""
    return not torch.compiler.is_compiling() and has_triton(x.device)


def product_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product would read this tensor."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether Triton's kernels run on this device. On a GPU where they do not, it warns once."""
    if device.type != "cuda":
        return False
    if problem := triton_problem(device):
        logger.warning("Slower PyTorch code runs in place of Triton's kernels. %s", problem)
    return not problem


def too_old(device: torch.device) -> str | None:
    """Why a GPU is too old for Triton's kernels; None if it is not."""
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= MIN_CAPABILITY:
        return None
    return f"Triton needs compute capability 7.0 (Volta), and this GPU has {major}.{minor}."


def triton_problem(device: torch.device) -> str | None:
    """Why Triton cannot start on a GPU, with the remedy; None if a small kernel ran."""
    if problem := too_old(device):
        return problem
    try:
        from .boxes_triton import nms_mask_triton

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
