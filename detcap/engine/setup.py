"""Process-wide set-up for the command line. Importing detcap does none of this."""

import argparse
import contextlib
import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.env import seed_all_rng
from detectron2.utils.logger import setup_logger

from ..config import add_detcap_config, find_config, merge_file, overridden
from ..data.catalog import register_declared
from ..runtime.memory import keep_freed_memory

logger = logging.getLogger(__name__)

_LOGGERS = "fvcore", "detectron2", "detcap"


def load_config(path: str, overrides: list[str]) -> CfgNode:
    """The config of a file and `KEY VALUE` overrides, ready to run."""
    cfg = get_cfg()
    add_detcap_config(cfg)
    merge_file(cfg, find_config(path))
    return ready(overridden(cfg, overrides))


def ready(cfg: CfgNode) -> CfgNode:
    """Settle the device, freeze the config, and register the data sets that it declares."""
    if cfg.MODEL.DEVICE == "cuda" and not torch.cuda.is_available():
        logger.warning("No CUDA device was found; running on the CPU.")
        cfg.MODEL.DEVICE = "cpu"
    cfg.freeze()
    register_declared(cfg)
    return cfg


def setup(args: argparse.Namespace) -> CfgNode:
    """The config that Detectron2's usual arguments describe, with logging and seeds set up."""
    cfg = load_config(args.config_file, args.opts)
    start_process(cfg)
    return cfg


def start_process(cfg: CfgNode, training: bool = True, quiet: bool = False) -> None:
    """Detectron2's `default_setup`, but `config.yaml` is left alone until training starts.

    Args:
        training: False for an evaluation, which does not tune cuDNN.
        quiet: the caller has set up the logs.
    """
    silence_known_noise()
    rank = comm.get_rank()
    for name in () if quiet else _LOGGERS:
        setup_logger(cfg.OUTPUT_DIR, distributed_rank=rank, name=name)
    logger.info("Process %d of %d, started as %s", rank, comm.get_world_size(), sys.argv)
    if cfg.OUTPUT_DIR and comm.is_main_process():  # on a terminal they would bury the rest
        os.makedirs(cfg.OUTPUT_DIR, exist_ok=True)
        path = os.path.join(cfg.OUTPUT_DIR, "log.txt")
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"Environment:\n{collect_env_info()}\nFull config:\n{cfg.dump()}\n")
        logger.info("The environment and the full config are in %s", path)
    seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + rank)
    if training:
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    if cfg.MODEL.DEVICE == "cpu":
        keep_freed_memory()


def reseed(cfg: CfgNode, iteration: int) -> None:
    """Give a resumed run with a SEED new random numbers, or it would repeat its first batches."""
    if cfg.SEED >= 0 and iteration:
        seed_all_rng(random.Random(f"{cfg.SEED} {comm.get_rank()} {iteration}").getrandbits(31))


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send the logs of detcap and Detectron2 to a handler, and no longer to the root logger."""
    loggers = [(x, x.level, x.propagate) for x in map(logging.getLogger, _LOGGERS)]
    for each, *_ in loggers:
        each.addHandler(handler)
        each.setLevel(logging.INFO)
        each.propagate = False
    try:
        yield
    finally:
        for each, level, each.propagate in loggers:
            each.removeHandler(handler)
            each.setLevel(level)
        handler.close()


def log_file(folder: str) -> logging.FileHandler:
    """A handler that adds to a run's `log.txt`."""
    handler = logging.FileHandler(
        os.path.join(folder, "log.txt"), encoding="utf-8", errors="backslashreplace"
    )
    form = "[%(asctime)s] %(name)s %(levelname)s: %(message)s"
    handler.setFormatter(logging.Formatter(form, "%m/%d %H:%M:%S"))
    return handler


def silence_known_noise() -> None:
    """Hide the warnings that Detectron2 causes and that a user can do nothing about."""
    for message in "torch.meshgrid", "pkg_resources is deprecated":
        warnings.filterwarnings("ignore", message)
