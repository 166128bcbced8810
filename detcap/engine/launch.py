"""Starting one process per GPU, by Detectron2's flags or under `torchrun`."""

import argparse
import datetime
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from detectron2 import engine
from detectron2.utils import comm
from torch import distributed

Main = Callable[[argparse.Namespace], Any]

# The other processes wait while the main one scores a whole validation set.
_TIMEOUT = datetime.timedelta(hours=2)


def launch(main: Main, args: argparse.Namespace) -> None:
    """Call `main(args)` in every process. Without a GPU, `--num-gpus` counts CPU processes."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if args.num_gpus * args.num_machines > 1:
            raise ValueError("torchrun starts the processes; leave out --num-gpus, --num-machines")
        keys = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE"
        _run(main, args, "env://", *(int(os.environ[key]) for key in keys))
    elif args.num_gpus * args.num_machines <= 1:
        main(args)
    elif torch.cuda.is_available():
        machines = args.num_machines, args.machine_rank, args.dist_url
        _pass_on_sigterm()
        engine.launch(main, args.num_gpus, *machines, args=(args,), timeout=_TIMEOUT)
    else:  # release 0.6 of Detectron2 knows only NCCL
        _pass_on_sigterm()
        with tempfile.TemporaryDirectory() as folder:
            url = f"file://{folder}/meeting" if args.num_machines == 1 else args.dist_url
            torch.multiprocessing.spawn(_cpu_worker, (main, args, url), args.num_gpus)


def _pass_on_sigterm() -> None:
    """The workers save and end; if their parent died of the signal, they would die unsaved."""

    def pass_on(*_: Any) -> None:
        for worker in multiprocessing.active_children():
            worker.terminate()

    signal.signal(signal.SIGTERM, pass_on)


def _cpu_worker(local_rank: int, main: Main, args: argparse.Namespace, url: str) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // args.num_gpus))
    rank = args.machine_rank * args.num_gpus + local_rank
    _run(main, args, url, local_rank, args.num_gpus, rank, args.num_gpus * args.num_machines)


def _run(
    main: Main,
    args: argparse.Namespace,
    url: str,
    local_rank: int,
    local_size: int,
    rank: int,
    world_size: int,
) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, url, _TIMEOUT, world_size, rank)
    for first in range(0, world_size, local_size):
        group = distributed.new_group(list(range(first, first + local_size)))
        if first == rank - local_rank:
            comm._LOCAL_PROCESS_GROUP = group  # release 0.6 has no setter
    main(args)
    comm.synchronize()
    distributed.destroy_process_group()
