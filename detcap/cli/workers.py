"""Sharing photos among processes. One photo's layers are too small to keep several cores busy."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.pool import ExceptionWithTraceback  # type: ignore[attr-defined]
from typing import Any

import torch

from ..config import within
from ..predict.result import Result
from ..runtime.graphs import LONG_JOB

Work = Callable[[list[Any]], Iterator[Result]]

# Each holds a photo's activations, and needs a few photos to pay for its start.
MAX_DEFAULT_WORKERS, MIN_PHOTOS_EACH = 8, 4
_PHOTOS_AHEAD = 2048  # in one process: enough for a GPU's graphs to pay
_BATCHES_AHEAD = 16  # for each worker, while a slow photo holds up the results
_PR_SET_PDEATHSIG = 1


def count_workers(asked: int | None, photos: int | None, device: torch.device) -> int:
    """How many processes to use. They share the model by forking, which only Linux does safely.

    Args:
        asked: `--workers`.
        photos: their number, if it is known.
        device: the model's.
    """
    possible = device.type == "cpu" and sys.platform == "linux"
    photos = sys.maxsize if photos is None else photos
    if asked is None:
        usual = min(torch.get_num_threads(), MAX_DEFAULT_WORKERS)
        return usual if possible and photos >= usual * MIN_PHOTOS_EACH else 1
    if within("--workers", asked, 1) > 1 and not possible:
        raise ValueError("--workers needs Linux and the CPU; leave it out, or add --device cpu")
    return min(asked, photos)


def in_workers(
    work: Work,
    photos: Iterable[Any],
    workers: int,
    batch: int,
    is_ready: Callable[[], bool] = lambda: True,
) -> Generator[Result, None, None]:
    """Yield the results of `work` for all photos in order, computed by several processes.

    Args:
        work: captions a list of photos.
        photos: what `work` needs for each. Only a few are read ahead.
        workers: processes, each with one thread. With 1, the work is done here.
        batch: how many photos a process takes at a time.
        is_ready: whether the next photo has come. No result is kept waiting for it.
    """
    if workers <= 1:
        for part in _batches(photos, batch * max(LONG_JOB, _PHOTOS_AHEAD // batch), is_ready):
            yield from work(part)
        return
    batches = _batches(photos, batch, is_ready)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or each fork would warn
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # thread pools do not survive a fork
    try:
        # The first photo loads and converts the model here, once for all.
        for first in batches:
            yield from (results := list(work(first)))
            if any(result.error is None for result in results):
                break
        yield from _in_forks(work, batches, workers, is_ready)
    finally:
        torch.set_num_threads(threads)


def _batches(photos: Iterable[Any], size: int, is_ready: Callable[[], bool]) -> Iterator[list[Any]]:
    batch = []
    for photo in photos:
        batch.append(photo)
        if len(batch) == size or not is_ready():
            yield batch
            batch = []
    if batch:
        yield batch


def _in_forks(
    work: Work, batches: Iterator[list[Any]], workers: int, is_ready: Callable[[], bool]
) -> Iterator[Result]:
    # Each worker has a pipe of its own, which ends when it dies. A pool's shared queue would wait
    # for ever for the rest of a killed worker's message. Only idle workers are sent a batch, so
    # that both ends of a pipe never wait to send.
    idle, busy, arrived = list[Any](), dict[Any, int](), dict[int, Any]()
    sent = given = 0
    with contextlib.ExitStack() as stack:
        while True:
            has_room = len(busy) < workers and sent - given < _BATCHES_AHEAD * workers
            if has_room and (sent == given or is_ready()) and (batch := next(batches, None)):
                pipe = idle.pop() if idle else _start(work, stack)
                with _alive():
                    pipe.send(batch)
                busy[pipe], sent = sent, sent + 1
            elif sent == given:
                return
            elif finished := wait(list(busy), 0 if given in arrived else None):
                idle += finished
                with _alive():
                    arrived |= {busy.pop(pipe): pipe.recv() for pipe in idle[-len(finished) :]}
            elif isinstance(results := arrived.pop(given), Exception):
                raise results
            else:
                given += 1
                yield from results


def _start(work: Work, stack: contextlib.ExitStack) -> Any:
    """Fork a worker that ends with `stack`, and return its pipe."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(work, theirs, os.getpid()), daemon=True)
    with theirs:
        process.start()
    stack.enter_context(ours)
    stack.callback(process.join)
    stack.callback(process.kill)
    return ours


@contextlib.contextmanager
def _alive() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise OSError(
            "a worker was killed, perhaps for lack of memory; pass fewer --workers, and --resume "
            "to keep what --jsonl holds"
        ) from None


def _serve(work: Work, pipe: Connection, parent: int) -> None:
    """Answer each batch with its results, or with an error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    # An orphan would hold the lock on --jsonl for ever.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    torch.set_num_threads(1)  # LLVM's OpenMP forgets it at a fork
    torch.default_generator.seed()  # or all would draw the same samples
    while batch := pipe.recv():
        try:
            pipe.send(list(work(batch)))
        except Exception as error:
            pipe.send(ExceptionWithTraceback(error, error.__traceback__))
