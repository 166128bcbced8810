"""Explaining a lack of GPU memory, and tuning the host's allocator."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

FOR_TRAINING = (
    "raise SOLVER.ACCUMULATION_STEPS, or lower SOLVER.IMS_PER_BATCH or INPUT.MIN_SIZE_TRAIN"
)
FOR_INFERENCE = "lower TEST.IMS_PER_BATCH (--batch-size) or INPUT.MIN_SIZE_TEST"


def is_out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's allocator raises `OutOfMemoryError`; CUDA and cuBLAS say it in words."""
    words = "out of memory", "_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or any(x in str(error) for x in words)


@contextmanager
def explain_out_of_memory(work: str, advice: str) -> Iterator[None]:
    """Make an out-of-memory error name the work that did not fit, and the way out."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(f"out of GPU memory for {work}; {advice}") from error


def keep_freed_memory() -> None:
    """Stop glibc from unmapping large tensors, whose pages each step would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def return_freed_memory() -> None:
    """Hand back what small objects have left in the heap, where no large tensor would fit."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
