"""The host's side of inference: from dicts to padded tensors, and from ids to captions."""

import copy
import logging
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..batching import detections as given
from ..batching.images import Input, Size, image_sizes, pad_images
from ..batching.requests import Request
from ..batching.scene import Scene
from ..runtime.graphs import to_device
from ..structures import Detected, Detections, Requests
from ..text.editing import close_up
from ..text.tokenizer import DEFAULT_TOKENIZER

if TYPE_CHECKING:
    from .base import CaptionModel
    from .meta_arch import CaptionRCNN

logger = logging.getLogger(__name__)


class CaptionIds(NamedTuple):
    regions: Tensor  # (B, R) each region's detection, or -1
    picked: Tensor  # (B, G) likewise for the guides' boxes
    heads: dict[str, Any]  # what each head's search returns


class _WithoutCaptions(dict[str, Any]):
    """The detections are sound, so only asking for the captions is an error."""

    def __missing__(self, key: str) -> Any:
        if key != "captions":
            raise KeyError(key)
        raise ValueError(
            "the checkpoint that was loaded has no caption head, so its captions would be "
            "gibberish; train a head first, or set MODEL.WEIGHTS to a detcap checkpoint"
        )


@torch.no_grad()
def infer(model: "CaptionModel", inputs: Sequence[Input]) -> list[dict[str, Any]]:
    requests = [model.request_encoder.read(item) for item in inputs]
    graphs = model.execution.uses_graphs(model.device)
    fixed, reason = model.choose_path(training=False, graphs=graphs)
    groups = model.padding.group(inputs)
    if inputs and "detected" in inputs[0]:
        fixed, reason = False, "detections come from the feature cache"
        groups = {(0, 0): list(range(len(inputs)))}
    if not model.path_counts:
        logger.info("Inference takes the %s path: %s", "fixed-shape" if fixed else "stock", reason)

    outputs: dict[int, dict[str, Any]] = {}
    for shape, rows in groups.items():
        batch = [inputs[i] for i in rows], [requests[i] for i in rows], shape
        with model.execution.autocast(model.device, training=False):
            model.run_backbone.refresh(model.device)
            result = _fixed(model, *batch, graphs) if fixed else None
            instances, ids = result or _stock(model, *batch, graphs)
        model.path_counts["fixed" if result else "fallback" if fixed else "stock"] += 1
        ids = to_device(ids, "cpu")
        for i, row in enumerate(rows):
            mine = tree_map_only(Tensor, itemgetter(i), ids)
            outputs[row] = _decode(model, requests[row], instances[i], mine)
    return [outputs[i] for i in range(len(inputs))]


@torch.no_grad()
def detect_alone(model: "CaptionModel", item: Input) -> Detected:
    """What the feature cache keeps of an image."""
    with model.execution.autocast(model.device, training=False):
        model.run_backbone.refresh(model.device)
        with model.execution.kernels(model.device):
            features, (found,) = model.detect([item], model.padding.batch_shape([item]))
    return Detected(features[model.region_pooler.in_feature][0], found)


def run_fixed(
    model: "CaptionRCNN", images: Tensor, sizes: Tensor, requests: Requests
) -> tuple[Detections, CaptionIds, Tensor]:
    """`model.forward_fixed` in the fastest way that the device has."""
    if model.execution.uses_graphs(model.device):
        return model.graphs.run(model.forward_fixed, images, sizes, requests)
    with model.execution.kernels(model.device):
        return model.forward_fixed(
            images, sizes, requests, model.execution.stops_early(model.device)
        )


def _fixed(
    model: Any, inputs: list[Input], requests: list[Request], shape: Size, graphs: bool
) -> tuple[list[Instances], CaptionIds] | None:
    # Batches are filled up to a power of two, which bounds the number of graphs.
    spare = 2 ** (len(inputs) - 1).bit_length() - len(inputs) if graphs else 0
    images, sizes = pad_images(inputs + inputs[-1:] * spare, shape, model.device)
    encoded = model.request_encoder.encode(requests + requests[-1:] * spare)
    found, ids, overflow = run_fixed(model, images, sizes, to_device(encoded, model.device))
    return None if overflow.any() else (given.to_instances(found, image_sizes(inputs)), ids)


def _stock(
    model: "CaptionModel", inputs: list[Input], requests: list[Request], shape: Size, graphs: bool
) -> tuple[list[Instances], CaptionIds]:
    device = model.device
    with model.execution.kernels(device):
        if "detected" in inputs[0]:
            maps = [item["detected"].feature for item in inputs]
            # Copies, since the boxes are rescaled in place.
            detected = [copy.deepcopy(item["detected"].instances) for item in inputs]
            features = {model.region_pooler.in_feature: given.stack_maps(maps).to(device).float()}
        else:
            features, detected = model.detect(inputs, shape)
        instances = [
            (found if r.given is None else r.given).to(device)
            for r, found in zip(requests, detected, strict=True)
        ]
        sizes = torch.tensor(image_sizes(inputs), device=device)
        encoded = to_device(model.request_encoder.encode(requests), device)
        found = given.from_instances(instances)
        seen = model.regions(features, found, sizes, encoded, trim=not graphs)
        if graphs:  # regions have one shape whatever the image's, so the heads need few graphs
            return instances, model.graphs.run(model.run_heads, *seen)
        return instances, model.run_heads(*seen, eager=True)


def _decode(
    model: "CaptionModel", request: Request, instances: Instances, ids: CaptionIds
) -> dict[str, Any]:
    scene = Scene.build(request, instances, ids.regions, ids.picked)
    if model.lacks_trained_heads:
        return _WithoutCaptions(instances=scene.instances)
    output: dict[str, Any] = {"instances": scene.instances, "captions": []}
    for name, head in model.caption_heads.items():
        output["captions"] += head.decode(ids.heads[name], scene)
        output |= head.extras(ids.heads[name])
    if model.language.lexicon.tokenizer != DEFAULT_TOKENIZER:
        output["captions"] = list(map(close_up, output["captions"]))
    return output
