"""What to tell someone whose GPU has run out of memory."""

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
