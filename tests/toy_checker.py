"""Judges captions of toy scenes by parsing them, with nothing from the model's own text code."""

import json
import re
from collections import defaultdict

PLURALS = {
    "circle": "circles",
    "ring": "rings",
    "square": "squares",
    "picture frame": "picture frames",
    "triangle": "triangles",
    "arrow head": "arrow heads",
    "cross": "crosses",
    "plus sign": "plus signs",
    "half moon": "half moons",
    "arch": "arches",
}
COUNTS = {"a": 1, "an": 1, "two": 2, "three": 3}
NAMES = "|".join([*PLURALS.values(), *PLURALS])
PHRASE = rf"(an?|two|three) (?:(red|green|blue|orange) )?({NAMES})"
SENTENCE = re.compile(rf"(?:we see )?{PHRASE} (above|below|left of|right of) {PHRASE}")


def load_scenes(path):
    """Image id -> its two groups, each with name, form, colour, class and corner boxes."""
    document = json.loads(path.read_text())
    classes = {c["id"]: c["name"] for c in document["categories"]}
    scenes = defaultdict(lambda: [{"boxes": []}, {"boxes": []}])
    for entry in document["annotations"]:
        x, y, w, h = entry["bbox"]
        group = scenes[entry["image_id"]][entry["group"]]
        group["boxes"].append((x, y, x + w, y + h))
        group.update(name=entry["name"], colour=entry["colour"], kind=classes[entry["category_id"]])
        group["form"] = PLURALS[entry["name"]] if len(group["boxes"]) > 1 else entry["name"]
    return dict(scenes)


def iou(a, b):
    width, height = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in range(2))
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return width * height / (sum(areas) - width * height)


def slot_is_right(caption, grounding, groups):
    """The word names what is in its box, in the right number, and so does any count before it."""
    counts = [w for w in caption.text[: grounding.span[0]].split()[-2:] if w in COUNTS]
    return any(
        group["form"] == grounding.word
        and [COUNTS[w] for w in counts] == [len(group["boxes"])]
        and any(iou(box, grounding.box) >= 0.5 for box in group["boxes"])
        for group in groups
    )


def by_class(text, groups):
    """The text and groups with each fine-grained name replaced by its class's."""
    names = list(PLURALS)
    for own, other in zip(names[::2], names[1::2], strict=True):
        for old, new in (PLURALS[other], PLURALS[own]), (other, own):
            text = re.sub(rf"\ban? {old}\b", f"a {new}", text).replace(old, new)
            groups = [g | {"form": new} if g["form"] == old else g for g in groups]
    return text, groups


def is_true(text, groups):
    """Grammatical, and true in counts, colours, names and relation."""
    match = SENTENCE.fullmatch(text)
    if not match:
        return False
    parts = match.groups()
    return any(
        _describes(parts[:3], a) and _describes(parts[4:], b) and _holds(parts[3], a, b)
        for a, b in (groups, groups[::-1])
    )


def _describes(phrase, group):
    count, colour, name = phrase
    agrees = count not in ("a", "an") or (count == "an") == ((colour or name)[0] in "aeiou")
    right = COUNTS[count] == len(group["boxes"]) and name == group["form"]
    return agrees and right and colour in (None, group["colour"])


def _holds(relation, a, b):
    if relation in ("below", "right of"):
        a, b = b, a
    axis = 1 if relation in ("above", "below") else 0
    return max(box[axis + 2] for box in a["boxes"]) <= min(box[axis] for box in b["boxes"])
