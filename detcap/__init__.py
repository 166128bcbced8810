"""Grounded image captioning for Detectron2. The names below are the public API."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("detectron2") is None:
    raise ImportError(
        "detcap needs Detectron2, which is not on PyPI. Install it with "
        "`conda install -c conda-forge detectron2 py-opencv`, or, after PyTorch, with "
        "`pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2`."
    )
if import_module("torch").__version__ < "2.10":  # it compares as a version, not as text
    raise ImportError(
        "detcap needs PyTorch 2.10 or later, and a Detectron2 that is built for it. Earlier "
        "releases can run code from a checkpoint (CVE-2026-24747)."
    )

from .checkpoint.checkpointer import CaptionCheckpointer
from .config import add_detcap_config, merge_file
from .data.catalog import register_coco_captions
from .data.mapper import CaptionMapper
from .modeling.branch import CaptionBranch
from .modeling.decoders import DECODER_REGISTRY, Decoded, Decoder, Memory
from .modeling.detectors import DETECTOR_REGISTRY, Detector
from .modeling.heads import CAPTION_HEADS_REGISTRY, CGO, NBT, SequenceHead
from .modeling.meta_arch import CaptionedDetector, CaptionRCNN, attach_caption_heads
from .modeling.proposals import detect_proposals
from .modeling.self_critical import REWARD_REGISTRY
from .predict.captioner import Captioner
from .predict.result import Result
from .structures import Caption, Grounding, Guide, Precomputed, Regions, SearchOptions, Word
from .text.language import Language
from .text.tokenizer import TOKENIZER_REGISTRY

if TYPE_CHECKING:
    from .engine.trainer import CaptionTrainer
    from .evaluation.captions import CaptionEvaluator
    from .predict.batches import BatchCaptioner
    from .visualization.visualizer import CaptionVisualizer

__version__ = "0.3.0"

__all__ = [
    "CAPTION_HEADS_REGISTRY",
    "CGO",
    "DECODER_REGISTRY",
    "DETECTOR_REGISTRY",
    "NBT",
    "REWARD_REGISTRY",
    "TOKENIZER_REGISTRY",
    "BatchCaptioner",
    "Caption",
    "CaptionBranch",
    "CaptionCheckpointer",
    "CaptionEvaluator",
    "CaptionMapper",
    "CaptionRCNN",
    "CaptionTrainer",
    "CaptionVisualizer",
    "CaptionedDetector",
    "Captioner",
    "Decoded",
    "Decoder",
    "Detector",
    "Grounding",
    "Guide",
    "Language",
    "Memory",
    "Precomputed",
    "Regions",
    "Result",
    "SearchOptions",
    "SequenceHead",
    "Word",
    "__version__",
    "add_detcap_config",
    "attach_caption_heads",
    "detect_proposals",
    "merge_file",
    "register_coco_captions",
]

# Captioning needs none of these, so they are imported when they are first asked for.
_LAZY = {
    "BatchCaptioner": ".predict.batches",
    "CaptionEvaluator": ".evaluation.captions",
    "CaptionTrainer": ".engine.trainer",
    "CaptionVisualizer": ".visualization.visualizer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
