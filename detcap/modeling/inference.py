"""The host's side of inference: from dicts to padded tensors, and from ids to captions."""

import logging
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from detectron2.structures import ImageList, Instances
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..structures import Detections, Requests
from .detection import given, stock
from .graphs import to_device
from .images import Input, Size, image_sizes, pad_images
from .requests import Request
from .scene import Scene

if TYPE_CHECKING:
    from .meta_arch import CaptionRCNN

logger = logging.getLogger(__name__)


class CaptionIds(NamedTuple):
    regions: Tensor  # (B, R) each region's detection, or -1
    picked: Tensor  # (B, G) likewise for the guides' boxes
    heads: dict[str, Any]  # what each head's search returns


@torch.no_grad()
def infer(model: "CaptionRCNN", inputs: Sequence[Input]) -> list[dict[str, Any]]:
    requests = [model.request_encoder.read(item) for item in inputs]
    graphs = model.execution.uses_graphs(model.device)
    fixed, reason = model.choose_path(training=False, graphs=graphs)
    if not model.path_counts:
        logger.info("Inference takes the %s path: %s", "fixed-shape" if fixed else "stock", reason)

    outputs: dict[int, dict[str, Any]] = {}
    for shape, rows in model.padding.group(inputs).items():
        batch = [inputs[i] for i in rows], [requests[i] for i in rows], shape
        with model.execution.autocast(model.device, training=False):
            model.run_backbone.refresh(model.device)
            result = _fixed(model, *batch, graphs) if fixed else None
            instances, ids = result or _stock(model, *batch)
        model.path_counts["fixed" if result else "fallback" if fixed else "stock"] += 1
        ids = to_device(ids, "cpu")
        for i, row in enumerate(rows):
            mine = tree_map_only(Tensor, itemgetter(i), ids)
            outputs[row] = _decode(model, requests[row], instances[i], mine)
    return [outputs[i] for i in range(len(inputs))]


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
    model: "CaptionRCNN", inputs: list[Input], requests: list[Request], shape: Size, graphs: bool
) -> tuple[list[Instances], CaptionIds] | None:
    # Batches are filled up to a power of two, which bounds the number of graphs.
    spare = 2 ** (len(inputs) - 1).bit_length() - len(inputs) if graphs else 0
    images, sizes = pad_images(inputs + inputs[-1:] * spare, shape, model.device)
    encoded = model.request_encoder.encode(requests + requests[-1:] * spare)
    found, ids, overflow = run_fixed(model, images, sizes, to_device(encoded, model.device))
    return None if overflow.any() else (given.to_instances(found, image_sizes(inputs)), ids)


def _stock(
    model: "CaptionRCNN", inputs: list[Input], requests: list[Request], shape: Size
) -> tuple[list[Instances], CaptionIds]:
    images, sizes = pad_images(inputs, shape, model.device)
    features = model.features(images, sizes)
    instances: list[Any] = [None if r.given is None else r.given.to(model.device) for r in requests]
    if any(x is None for x in instances):
        batch = ImageList(images, image_sizes(inputs))
        detected = stock.detect(model.proposal_generator, model.roi_heads, batch, features)
        instances = [b if a is None else a for a, b in zip(instances, detected, strict=True)]
    encoded = to_device(model.request_encoder.encode(requests), model.device)
    found = given.from_instances(instances)
    return instances, model.search(features, found, sizes, encoded, eager=True)


def _decode(
    model: "CaptionRCNN", request: Request, instances: Instances, ids: CaptionIds
) -> dict[str, Any]:
    scene = Scene.build(request, instances, ids.regions, ids.picked)
    output: dict[str, Any] = {"instances": scene.instances, "captions": []}
    for name, head in model.caption_heads.items():
        output["captions"] += head.decode(ids.heads[name], scene)
        output |= head.extras(ids.heads[name])
    return output
