"""Running the checks, and describing the machine."""

import logging
import platform
import shutil
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

import detectron2
import torch
import torchvision

from .. import __version__
from ..evaluation.java import Meteor, tokenize_ptb
from ..layers.backend import has_triton
from ..layers.conv import has_fused_kernel
from ..runtime.execution import Execution
from . import Failed, Skipped
from .kernels import check_kernels
from .models import check_detector, check_inference_graph, check_training_graph

logger = logging.getLogger(__name__)


class Result(NamedTuple):
    """The outcome of one check."""

    name: str
    status: str  # "ok", "failed" or "skipped"
    detail: str


def check_java(device: torch.device) -> str:
    """Check that the PTB tokenizer and METEOR start, and answer correctly."""
    if shutil.which("java") is None:
        raise Skipped("Java is not on PATH; METEOR and the exact tokenizer need it (openjdk)")
    if (tokens := tokenize_ptb(["A dog isn't here."])) != ["a dog is n't here"]:
        raise Failed(f"the tokenizer gave {tokens}")
    meteor = Meteor()
    try:
        score = meteor.score([(tokens[0], tokens)])
    finally:
        meteor.close()
    if score < 0.99:
        raise Failed(f"METEOR gave {score} for a caption that equals its reference")
    return "the tokenizer and METEOR start, and answer correctly"


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "fixed_shape_detector": check_detector,
    "kernels": check_kernels,
    "inference_graph": check_inference_graph,
    "training_graph": check_training_graph,
    "java": check_java,
}


def run_check(name: str, device: torch.device) -> Result:
    """Run one of `CHECKS`. Whatever goes wrong in it is its failure."""
    try:
        return Result(name, "ok", CHECKS[name](device))
    except Skipped as reason:
        return Result(name, "skipped", str(reason))
    except Failed as reason:
        return Result(name, "failed", str(reason))
    except Exception as error:
        logger.info("The check %s raised an error", name, exc_info=True)
        return Result(name, "failed", f"{type(error).__name__}: {error}")


def versions() -> dict[str, str | None]:
    """The versions of what the fast paths depend on; None for what is missing."""
    triton = next(iter(metadata.distributions(name="triton")), None)
    return {
        "detcap": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "torchvision": torchvision.__version__,
        "detectron2": detectron2.__version__,
        "cuda": torch.version.cuda,
        "triton": triton.version if triton else None,
    }


def describe_device(device: torch.device) -> str:
    """A device's name and size."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{device}: {card.name}, {card.total_memory / 2**30:.0f} GiB"
    return f"cpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def paths(device: torch.device) -> dict[str, str]:
    """The code that each stage of a Faster R-CNN with heads runs by default on a device."""
    execution, stages = Execution(), {}
    graphs = execution.uses_graphs(device)
    for work, training in ("inference", False), ("training", True):
        path = "fixed-shape" if execution.path(None, graphs, training)[0] else "stock"
        dtype = str(execution.dtype(device, training)).removeprefix("torch.")
        stages[work] = f"{path} detector, {dtype}, {'one CUDA graph' if graphs else 'eager'}"
    fused = has_fused_kernel(device, execution.dtype(device, training=False))
    stages["backbone"] = "fused convolutions" if fused else "PyTorch's convolutions"
    fallback = "PyTorch, as Triton cannot start" if device.type == "cuda" else "CPU kernels"
    stages["NMS, RoIAlign and matching"] = "Triton" if has_triton(device) else fallback
    return stages
