"""Measure `--box`: whether two unlike things in a photo get captions that each fit their own best.

A photo's pair is its two largest true boxes of different classes that are mostly apart.
"""

import argparse
import itertools
import json
import os
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, pairwise_ioa
from PIL import Image

from detcap import Captioner
from detcap.data.photos import read_photo
from detcap.modeling.encoders.siglip import SiglipImages, SiglipTexts


def pairs_in(coco: dict[str, Any], min_side: float) -> dict[str, Any]:
    """For each photo that has a pair: its two class names, and its two boxes."""
    names, things = {x["id"]: x["name"] for x in coco["categories"]}, defaultdict(list)
    for entry in sorted(coco["annotations"], key=lambda x: -x["bbox"][2] * x["bbox"][3]):
        x, y, width, height = entry["bbox"]
        if min(width, height) >= min_side and not entry.get("iscrowd"):
            thing = names[entry["category_id"]], (x, y, x + width, y + height)
            things[entry["image_id"]].append(thing)
    found = {}
    for image in coco["images"]:
        for pair in itertools.combinations(things[image["id"]], 2):
            classes, boxes = zip(*pair, strict=True)
            inside = pairwise_ioa(Boxes(torch.tensor(boxes[:1])), Boxes(torch.tensor(boxes[1:])))
            if classes[0] != classes[1] and inside < 0.5:
                found[image["file_name"]] = classes, np.array(boxes)
                break
    return found


def widened(boxes: np.ndarray, margin: float, photo: Image.Image) -> np.ndarray:
    """Each side moves out by `margin` of the box's size, within the photo."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    return (boxes + margin * np.hstack([-sizes, sizes])).clip(0, photo.size * 2)


@torch.no_grad()
def main(args: argparse.Namespace) -> None:
    """Print the shares of pairs, for each margin."""
    with open(args.instances, "rb") as file:
        pairs = list(pairs_in(json.load(file), args.min_side).items())[: args.count]
    captioner, images, texts = (
        Captioner.from_pretrained(args.weights),
        SiglipImages(),
        SiglipTexts(),
    )
    language, texts.prompt, scores = captioner.model.language, "{}", defaultdict(list)
    for name, (classes, boxes) in pairs:
        photo = read_photo(os.path.join(args.images, name))
        crops = [torch.from_numpy(np.array(photo.crop(x))).permute(2, 0, 1) for x in boxes.tolist()]
        vectors = torch.stack([images.embed(crop) for crop in crops])  # always without the margin
        for margin in args.margin:
            written = [x.text for x in captioner(photo, box=widened(boxes, margin, photo)).captions]
            fit = (texts.embed(written) @ vectors.T).numpy()  # (caption, region)
            said = [{x.category for x in language.lexicon.find(text)} for text in written]
            named = np.array([[language.class_names.index(x) in y for x in classes] for y in said])
            for key, value in {
                "SigLIP: each caption fits its region better than the other region": all(
                    fit.diagonal() > fit[:, ::-1].diagonal()
                ),
                "SigLIP: each region fits its caption better than the other caption": all(
                    fit.diagonal() > fit[::-1].diagonal()
                ),
                "SigLIP: the two fit better than when swapped": fit.trace() > fit[::-1].trace(),
                "classes: both captions name their own": named.diagonal().all(),
                "classes: more are named than when swapped": named.trace() > named[::-1].trace(),
            }.items():
                scores[margin, key].append(value)
            if args.verbose:
                print(name, margin, dict(zip(classes, written, strict=True)))
    for (margin, key), values in scores.items():
        print(f"margin {margin:g}: {np.mean(values):4.0%} of {len(values)} pairs. {key}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("images", help="the folder of photos")
    add("instances", help="their true boxes, in COCO's format")
    add("--weights", help="default: the starter")
    add("--margin", type=float, nargs="+", default=[0], help="on each side, as shares of the box")
    add("--min-side", type=float, default=48, help="of a box, in pixels (default: 48)")
    add("--count", type=int, help="the most photos to take")
    add("-v", "--verbose", action="store_true", help="print the captions")
    main(parser.parse_args())
