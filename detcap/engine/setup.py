"""Process-wide set-up for the command line. Importing detcap does none of this."""

import argparse
import ctypes
import logging
import platform
import warnings

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.engine import default_setup
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger

from ..config import add_detcap_config, find_config, merge_file, overridden
from ..data.catalog import register_declared


def load_config(path: str, overrides: list[str]) -> CfgNode:
    cfg = get_cfg()
    add_detcap_config(cfg)
    merge_file(cfg, find_config(path))
    cfg = overridden(cfg, overrides)
    if cfg.MODEL.DEVICE == "cuda" and not torch.cuda.is_available():
        logging.getLogger(__name__).warning("No CUDA device was found; running on the CPU.")
        cfg.MODEL.DEVICE = "cpu"
    cfg.freeze()
    register_declared(cfg)
    return cfg


def setup(args: argparse.Namespace) -> CfgNode:
    """The config that Detectron2's usual arguments describe, with logging and seeds set up."""
    silence_known_noise()
    args.config_file = find_config(args.config_file)
    cfg = load_config(args.config_file, args.opts)
    default_setup(cfg, args)
    setup_logger(cfg.OUTPUT_DIR, distributed_rank=comm.get_rank(), name="detcap")
    if cfg.MODEL.DEVICE == "cpu":
        keep_freed_memory()
    return cfg


def silence_known_noise() -> None:
    for message in "torch.meshgrid", "pkg_resources is deprecated":
        warnings.filterwarnings("ignore", message)


def keep_freed_memory() -> None:
    """Stop glibc from unmapping large tensors, whose pages each step would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
