"""Grounded image captioning for Detectron2. The names below are the public API."""

from importlib.util import find_spec

if find_spec("detectron2") is None:
    raise ImportError(
        "detcap needs Detectron2, which is not on PyPI. Install it with "
        "`conda install -c conda-forge detectron2 py-opencv`, or, after PyTorch, with "
        "`pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2`."
    )

from .checkpoint.checkpointer import CaptionCheckpointer
from .config import add_detcap_config
from .data.catalog import register_coco_captions
from .data.mapper import CaptionMapper
from .engine.trainer import CaptionTrainer
from .evaluation.captions import CaptionEvaluator
from .modeling.attached import CaptionedDetector, attach_caption_heads
from .modeling.heads import CAPTION_HEADS_REGISTRY, SequenceHead
from .modeling.meta_arch import CaptionRCNN
from .predict.captioner import Captioner
from .predict.result import Result
from .structures import Caption, Grounding, Guide, Regions
from .text.tokenizer import TOKENIZER_REGISTRY

__version__ = "0.2.0"

__all__ = [
    "CAPTION_HEADS_REGISTRY",
    "TOKENIZER_REGISTRY",
    "Caption",
    "CaptionCheckpointer",
    "CaptionEvaluator",
    "CaptionMapper",
    "CaptionRCNN",
    "CaptionTrainer",
    "CaptionedDetector",
    "Captioner",
    "Grounding",
    "Guide",
    "Regions",
    "Result",
    "SequenceHead",
    "add_detcap_config",
    "attach_caption_heads",
    "register_coco_captions",
]
