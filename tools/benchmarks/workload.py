"""Random weights and inputs that make as much work as a trained model on a busy photo."""

import random
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.modeling.backbone.resnet import BottleneckBlock
from detectron2.structures import Boxes, Instances
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from detcap.batching.images import Input, Size, pad_images
from detcap.modeling.backbone.folding import trunk_of
from detcap.modeling.decoders import TransformerDecoder, UpDownDecoder
from detcap.modeling.detectors.rcnn import fixed
from detcap.modeling.meta_arch import CaptionRCNN
from detcap.runtime.graphs import to_device
from detcap.structures import Requests
from detcap.text.vocabulary import END

WORDS, LENGTH = 9487, 16
MIN_CANDIDATES, MIN_REGIONS = 1000, 20
_DATASET = "detcap_benchmark"
_CLASSES = [str(category["name"]) for category in COCO_CATEGORIES if category["isthing"]]


def configure(cfg: CfgNode) -> CfgNode:
    """The config without its need for data or weights."""
    if _DATASET not in DatasetCatalog:
        named = {word for name in _CLASSES for word in name.split()}
        words = [f"w{i}" for i in range(WORDS - len(named))]
        DatasetCatalog.register(_DATASET, lambda: [{"captions": words + _CLASSES}])
        MetadataCatalog.get(_DATASET).thing_classes = _CLASSES
    cfg = cfg.clone()
    cfg.defrost()
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, cfg.MODEL.WEIGHTS = (_DATASET,), (), ""
    options = cfg.MODEL.CAPTION
    options.WORD_VECTORS, options.LEXICON = "", ""
    options.MIN_WORD_COUNT, options.MAX_LENGTH = 1, LENGTH
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(_CLASSES)
    # Real updates, but too small to change the work from step to step.
    cfg.SOLVER.BASE_LR = cfg.SOLVER.CAPTION.BASE_LR = 1e-9
    cfg.SOLVER.CAPTION.PARTS = []
    return cfg


def in_int8(cfg: CfgNode, size: Size, folder: str) -> CfgNode:
    """The config in int8, calibrated on one image, which it writes into the folder."""
    image = make_inputs(1, size, torch.device("cpu"))[0]["image"]
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(Path(folder, "photo.png"))
    cfg = cfg.clone()
    cfg.MODEL.CAPTION.PRECISION, cfg.MODEL.CAPTION.CALIBRATION = "int8", folder
    return cfg


def make_inputs(count: int, size: Size, device: torch.device) -> list[Input]:
    """Patchwork images on the device, each with 8 boxes and 5 captions."""
    generator, rng = torch.Generator().manual_seed(0), random.Random(0)
    inputs = []
    for _ in range(count):
        patches = [torch.rand(1, 3, n, n, generator=generator) for n in (5, 17, 61)]
        image = torch.stack([F.interpolate(x, size)[0] for x in patches]).mean(0) * 255
        corners = torch.rand(8, 2, 2, generator=generator).cumsum(1) * 0.45
        corners[:, 1] += 0.05
        boxes = Boxes((corners * torch.tensor(size[::-1])).flatten(1))
        labels = torch.randint(len(_CLASSES), (8,), generator=generator)
        captions = [
            " ".join([_CLASSES[label], *(f"w{rng.randrange(9000)}" for _ in range(LENGTH - 2))])
            for label in labels[:5]
        ]
        truth = Instances(size, gt_boxes=boxes, gt_classes=labels)
        inputs.append({"image": image.byte().to(device), "instances": truth, "captions": captions})
    return inputs


def encode_requests(model: CaptionRCNN, inputs: list[Input], device: torch.device) -> Requests:
    """What the inputs ask for, with the config's search, as tensors on a device."""
    branch = model.branch
    return to_device(branch.encode([branch.request_encoder.read(x) for x in inputs]), device)


@torch.no_grad()
def make_weights(cfg: CfgNode, size: Size) -> dict[str, Tensor]:
    """Scaled random weights. As initialised, a deep ResNet overflows fp16 and detects nothing."""
    torch.manual_seed(0)
    model = CaptionRCNN(cfg).to(cfg.MODEL.DEVICE).eval()
    trunk = trunk_of(model.backbone)
    trunk.stem.conv1.weight.mul_(model.pixel_std.mean() / 16)
    for module in model.modules():
        if isinstance(module, BottleneckBlock):
            module.conv3.norm.weight.fill_(0.1)
        elif isinstance(module, UpDownDecoder):
            module.words.bias[END] = -30  # every sentence runs to its full length
        elif isinstance(module, TransformerDecoder):
            module.word_bias[END] = -30

    scores = model.roi_heads.box_predictor.cls_score
    logits = _logits(model, make_inputs(1, size, model.device))[0]
    gain = 3 / logits.std(0)
    scores.weight.mul_(gain[:, None])
    scores.bias.sub_(logits.mean(0)).mul_(gain)
    return {key: value.cpu() for key, value in model.state_dict().items()}


@torch.no_grad()
def check_work(model: CaptionRCNN, inputs: list[Input]) -> dict[str, int]:
    """The least work that any of the inputs makes; an error if that is too little to mean much."""
    with (
        model.execution.autocast(model.device, training=False),
        model.inference.kernels(),
    ):
        model.inference.refresh()
        logits = _logits(model, inputs)
        requests = encode_requests(model, inputs, model.device)
        batch = pad_images(inputs, model.padding.batch_shape(inputs), model.device)
        _, ids, overflow = model.predict(*batch, requests)
    threshold = model.roi_heads.box_predictor.test_score_thresh
    work = {
        "candidates": int((logits.softmax(-1)[..., :-1] > threshold).sum((1, 2)).min()),
        "regions": int((ids.regions >= 0).sum(1).min()),
        "steps": min(int((x[0] != END).sum(-1).min()) for x in ids.heads.values()),
    }
    for name, least in zip(work, (MIN_CANDIDATES, MIN_REGIONS, LENGTH), strict=True):
        if work[name] < least:
            raise RuntimeError(f"the benchmark has {work[name]} {name}, and needs {least}")
    if overflow.any():
        raise RuntimeError("the benchmark would fall back; raise MODEL.CAPTION.NMS_CANDIDATES")
    return work


def _logits(model: CaptionRCNN, inputs: list[Input]) -> Tensor:
    images, sizes = pad_images(inputs, model.padding.batch_shape(inputs), model.device)
    features = model.features(images, sizes)
    proposals, _ = fixed.propose(model.proposal_generator, features, sizes)
    logits = fixed.box_outputs(model.roi_heads, features, proposals)[0].float()
    if not all(x.isfinite().all() for x in (logits, *features.values())):
        raise RuntimeError("the benchmark's activations are not finite")
    return logits
