"""Generated scenes whose captions cannot be guessed without looking.

A scene has two groups of one to three like shapes, side by side or one above the other. Each kind
of shape has two fine-grained names: one when filled, one in outline.
"""

import json
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from ..text.tokenizer import article

SIZE = 96
# Class -> (singular, plural) when filled, and in outline.
KINDS = {
    "circle": (("circle", "circles"), ("ring", "rings")),
    "square": (("square", "squares"), ("picture frame", "picture frames")),
    "triangle": (("triangle", "triangles"), ("arrow head", "arrow heads")),
    "cross": (("cross", "crosses"), ("plus sign", "plus signs")),
    "half moon": (("half moon", "half moons"), ("arch", "arches")),
}
COLOURS = {
    "red": (225, 45, 45),
    "green": (50, 190, 70),
    "blue": (70, 110, 245),
    "orange": (250, 170, 30),
}
NUMBERS = {2: "two", 3: "three"}
_OVERSAMPLE = 3
_CROSS_ARM = [(0.4, -1.0), (0.4, -0.4), (1.0, -0.4)]
# Outlines within the square from -1 to 1.
_OUTLINES: dict[str, list[complex]] = {
    "circle": [complex(math.cos(t * math.pi / 12), math.sin(t * math.pi / 12)) for t in range(24)],
    "square": [-0.9 - 0.9j, 0.9 - 0.9j, 0.9 + 0.9j, -0.9 + 0.9j],
    "triangle": [-1j, 1 + 1j, -1 + 1j],
    "cross": [complex(*point) * 1j**turn for turn in range(4) for point in _CROSS_ARM],
    "half moon": [
        complex(math.cos(t * math.pi / 12), 0.6 - 1.2 * math.sin(t * math.pi / 12))
        for t in range(13)
    ],
}


class _Group(NamedTuple):
    kind: str
    hollow: bool
    colour: str
    number: int

    def phrase(self, with_colour: bool) -> str:
        name = KINDS[self.kind][self.hollow][self.number > 1]
        name = f"{self.colour} {name}" if with_colour else name
        return f"{NUMBERS.get(self.number) or article(name)} {name}"


def write_toy_scenes(root: str | Path, train: int = 4000, val: int = 100, test: int = 200) -> None:
    """Write `images/`, `lexicon.txt`, and COCO-format captions and instances for each split.

    Each box also records its "name", "colour" and "group", for checking captions.

    Args:
        root: the folder to write into.
        train: the number of training scenes.
        val: of validation scenes.
        test: of test scenes.
    """
    root = Path(root)
    (root / "images").mkdir(parents=True, exist_ok=True)
    lines = [", ".join("/".join(forms) for forms in names) for names in KINDS.values()]
    (root / "lexicon.txt").write_text("\n".join(lines) + "\n")
    categories = [
        {"id": i, "name": kind, "supercategory": "shape"} for i, kind in enumerate(KINDS, 1)
    ]
    for split, count in {"train": train, "val": val, "test": test}.items():
        rng = random.Random(split)
        images: list[dict[str, Any]] = []
        captions: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        for image_id in range(1, count + 1):
            picture, sentences, objects = _scene(rng)
            name = f"{split}_{image_id:05}.png"
            picture.save(root / "images" / name, compress_level=1)
            images.append({"id": image_id, "file_name": name, "width": SIZE, "height": SIZE})
            captions += [{"image_id": image_id, "caption": text} for text in sentences]
            boxes += [{"image_id": image_id, **entry} for entry in objects]
        for kind, entries in ("captions", captions), ("instances", boxes):
            annotations = [{"id": i, **entry} for i, entry in enumerate(entries, 1)]
            document = {"images": images, "annotations": annotations, "categories": categories}
            (root / f"{kind}_{split}.json").write_text(json.dumps(document))


def _scene(rng: random.Random) -> tuple[Image.Image, list[str], list[dict[str, Any]]]:
    colours = rng.sample(list(COLOURS), 2)
    if rng.random() < 0.12:  # two like objects that differ only in colour and place
        kind, hollow = rng.choice(list(KINDS)), rng.random() < 0.5
        groups = [_Group(kind, hollow, colour, 1) for colour in colours]
    else:
        groups = [
            _Group(kind, rng.random() < 0.5, colour, rng.choice([1, 1, 2, 3]))
            for kind, colour in zip(rng.sample(list(KINDS), 2), colours, strict=True)
        ]
    stacked = rng.random() < 0.5
    shade = rng.randint(10, 60)
    picture = Image.new("RGB", (SIZE * _OVERSAMPLE,) * 2, (shade,) * 3)
    objects = []
    for half, group in enumerate(groups):
        for cell in rng.sample(range(3), group.number):
            across = 20 + 56 * half + rng.uniform(-4, 4)
            along = 17 + 31 * cell + rng.uniform(-1.5, 1.5)
            centre = complex(along, across) if stacked else complex(across, along)
            box = _draw(picture, group, centre, rng.uniform(11, 13.5))
            objects.append(
                {
                    "category_id": list(KINDS).index(group.kind) + 1,
                    "bbox": box,
                    "area": round(box[2] * box[3], 2),
                    "iscrowd": 0,
                    "name": KINDS[group.kind][group.hollow][0],
                    "colour": group.colour,
                    "group": half,
                }
            )
    relations = ("above", "below") if stacked else ("left of", "right of")
    # Most captions start at the top or the left, as people's do. The others say so at once,
    # or a model would need far longer to learn where to look.
    sentences = [
        f"{'we see ' * i}{groups[i].phrase(colour)} {relations[i]} {groups[1 - i].phrase(colour)}"
        for i, colour in ((0, True), (0, rng.random() < 0.7), (1, True))
    ]
    return picture.reduce(_OVERSAMPLE), sentences, objects


def _draw(picture: Image.Image, group: _Group, centre: complex, radius: float) -> list[float]:
    points = [centre + radius * point for point in _OUTLINES[group.kind]]
    corners = [(p.real * _OVERSAMPLE, p.imag * _OVERSAMPLE) for p in points]
    canvas, colour = ImageDraw.Draw(picture), COLOURS[group.colour]
    if group.hollow:
        canvas.line(corners + corners[:2], colour, 2 * _OVERSAMPLE, "curve")
    else:
        canvas.polygon(corners, colour)
    xs, ys = [p.real for p in points], [p.imag for p in points]
    return [round(v, 2) for v in (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))]
