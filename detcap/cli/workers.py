"""Sharing photos among processes. One photo's layers are too small to keep several cores busy."""

import ctypes
import itertools
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from ..config import within
from ..predict.result import Result

Work = Callable[[Sequence[int]], Iterator[Result]]

# Each holds a photo's activations, and needs a few photos to pay for its start.
MAX_USUAL, MIN_PHOTOS_EACH = 8, 4
_PR_SET_PDEATHSIG = 1

_work: Work


def count_workers(asked: int | None, photos: int, device: torch.device) -> int:
    """How many processes to use. They share the model by forking, which only Linux does safely."""
    possible = device.type == "cpu" and sys.platform == "linux"
    if asked is None:
        usual = min(torch.get_num_threads(), MAX_USUAL)
        return usual if possible and photos >= usual * MIN_PHOTOS_EACH else 1
    if within("--workers", asked, 1) > 1 and not possible:
        raise ValueError("--workers needs Linux and the CPU; leave it out, or add --device cpu")
    return min(asked, photos)


def in_workers(
    work: Work, photos: Sequence[int], workers: int, batch: int
) -> Generator[Result, None, None]:
    """`work(photos)`, in order, with `batch` photos at a time on each worker's one thread."""
    if workers <= 1:
        yield from work(photos)
        return
    batches = (photos[i : i + batch] for i in range(0, len(photos), batch))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or each fork would warn
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # thread pools do not survive a fork
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start, (work, os.getpid())
    )
    try:
        # The first photo loads and converts the model here, once for all.
        for first in batches:
            yield from (results := list(work(first)))
            if any(result.error is None for result in results):
                break
        futures = (pool.submit(_run, each) for each in batches)
        waiting = deque(itertools.islice(futures, 3 * workers))
        while waiting:
            yield from waiting.popleft().result()
            waiting.extend(itertools.islice(futures, 1))
    except BrokenProcessPool:
        raise OSError(
            "a worker was killed, perhaps for lack of memory; pass fewer --workers, and --resume "
            "to keep what --jsonl holds"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _start(work: Work, parent: int) -> None:
    global _work
    _work = work
    torch.set_num_threads(1)  # LLVM's OpenMP forgets it at a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    # An orphan would hold the lock on --jsonl for ever.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    torch.default_generator.seed()  # or all would draw the same samples


def _run(photos: Sequence[int]) -> list[Result]:
    return list(_work(photos))
