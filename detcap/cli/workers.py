"""Sharing photos among processes. One photo's layers are too small to keep several cores busy."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.pool import ExceptionWithTraceback  # type: ignore[attr-defined]
from typing import Any

import torch

from ..config import within
from ..predict.result import Result

Work = Callable[[Sequence[int]], Iterator[Result]]

# Each holds a photo's activations, and needs a few photos to pay for its start.
MAX_DEFAULT_WORKERS, MIN_PHOTOS_EACH = 8, 4
_PR_SET_PDEATHSIG = 1


def count_workers(asked: int | None, photos: int, device: torch.device) -> int:
    """How many processes to use. They share the model by forking, which only Linux does safely."""
    possible = device.type == "cpu" and sys.platform == "linux"
    if asked is None:
        usual = min(torch.get_num_threads(), MAX_DEFAULT_WORKERS)
        return usual if possible and photos >= usual * MIN_PHOTOS_EACH else 1
    if within("--workers", asked, 1) > 1 and not possible:
        raise ValueError("--workers needs Linux and the CPU; leave it out, or add --device cpu")
    return min(asked, photos)


def in_workers(
    work: Work, photos: Sequence[int], workers: int, batch: int
) -> Generator[Result, None, None]:
    """Yield the results of `work(photos)` in order, computed by several processes.

    Args:
        work: captions the photos with the given indices.
        photos: indices.
        workers: processes, each with one thread. With 1, the work is done here.
        batch: how many photos a process takes at a time.
    """
    if workers <= 1:
        yield from work(photos)
        return
    batches = (photos[i : i + batch] for i in range(0, len(photos), batch))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or each fork would warn
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # thread pools do not survive a fork
    try:
        # The first photo loads and converts the model here, once for all.
        for first in batches:
            yield from (results := list(work(first)))
            if any(result.error is None for result in results):
                break
        yield from _in_forks(work, list(batches), workers)
    finally:
        torch.set_num_threads(threads)


def _in_forks(work: Work, batches: Sequence[Sequence[int]], workers: int) -> Iterator[Result]:
    # Each worker has a pipe of its own, which ends when it dies. A pool's shared queue would wait
    # for ever for the rest of a killed worker's message.
    context = multiprocessing.get_context("fork")
    taken, pipes, arrived = context.Value("q", 0), list[Any](), dict[int, Any]()
    with contextlib.ExitStack() as stack:
        for _ in range(min(workers, len(batches))):
            ours, theirs = context.Pipe()
            arguments = work, batches, taken, theirs, os.getpid()
            process = context.Process(target=_serve, args=arguments, daemon=True)
            with theirs:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(stack.enter_context(ours))
        for index in range(len(batches)):
            while index not in arrived:
                for pipe in wait(pipes):
                    if message := _receive(pipe):
                        arrived |= message
                    else:
                        pipes.remove(pipe)
            if isinstance(results := arrived.pop(index), Exception):
                raise results
            yield from results


def _receive(pipe: Any) -> dict[int, Any]:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        raise OSError(
            "a worker was killed, perhaps for lack of memory; pass fewer --workers, and --resume "
            "to keep what --jsonl holds"
        ) from None


def _serve(
    work: Work, batches: Sequence[Sequence[int]], taken: Any, pipe: Connection, parent: int
) -> None:
    """Send {index: results or error} for each batch that this worker takes, and {} at the end."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    # An orphan would hold the lock on --jsonl for ever.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    torch.set_num_threads(1)  # LLVM's OpenMP forgets it at a fork
    torch.default_generator.seed()  # or all would draw the same samples
    while True:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(batches):
            return pipe.send({})
        try:
            pipe.send({index: list(work(batches[index]))})
        except Exception as error:
            pipe.send({index: ExceptionWithTraceback(error, error.__traceback__)})
