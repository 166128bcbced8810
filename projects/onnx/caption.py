#!/usr/bin/env python
"""Caption photos with the folder that `detcap export --format onnx` wrote."""

import argparse
import contextlib
import io
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps

VERSION = 2
FORMATS = "JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "JPEG2000", "AVIF"


class Captioner:
    """An exported model. Call it with an upright RGB photo."""

    def __init__(self, folder: Path) -> None:
        self.about = json.loads((folder / "vocabulary.json").read_bytes())
        if self.about["version"] > VERSION:
            raise ValueError(f"it is in format {self.about['version']}; use that detcap's script")
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")

    def __call__(self, photo: Image.Image) -> dict[str, Any]:
        """The "caption", and the boxes of its object "words" and of all "detections", in pixels."""
        words, word_regions, _, boxes, scores, labels = self.session.run(None, self.inputs(photo))
        boxes = (boxes * np.array(photo.size * 2)).tolist()
        words = [self.about["words"][i] for i in words if i]
        if "spelling" in self.about:
            text, words = spell(words, self.about["spelling"])
        else:
            text = re.sub(self.about["close_up"], "", " ".join(words))
        grounded = [(word, r) for word, r in zip(words, word_regions, strict=False) if r >= 0]
        return {
            "caption": text,
            "words": [{"word": word, "box": boxes[r]} for word, r in grounded],
            "detections": [
                {"category": self.about["classes"][label], "score": float(score), "box": box}
                for label, score, box in zip(labels, scores, boxes, strict=True)
                if label >= 0
            ],
        }

    def inputs(self, photo: Image.Image) -> dict[str, Any]:
        """The photo, resized and padded as detcap does it."""
        shorter, longest = self.about["resize"]["shorter"], self.about["resize"]["longest"]
        size = np.array([photo.height, photo.width])
        if shorter:
            exact = np.where(size == size.min(), shorter, shorter / size.min() * size)
            size = (exact * min(1, longest / exact.max()) + 0.5).astype(np.int64).clip(1)
        base, step = self.about["padding"]["base"], self.about["padding"]["step"]
        spare = np.where(size > base, -size, base - size) % step
        pixels = np.asarray(photo.resize(size[::-1].tolist(), Image.Resampling.BILINEAR))
        return {"image": np.pad(pixels, [(0, spare[0]), (0, spare[1]), (0, 0)]), "size": size}


def spell(words: list[str], rules: dict[str, Any]) -> tuple[str, list[str]]:
    """The sentence as the training captions would write it, and each word as it stands there."""
    while words and words[-1] in rules["not_last"]:
        words = words[:-1]
    # A name of several tokens is one word.
    owners = [i for i, word in enumerate(words) for _ in word.split()]
    tokens = ["", *" ".join(words).split(), ""]
    written, forms = [""] * len(words), rules["forms"]
    for owner, before, token, after in zip(owners, tokens, tokens[1:], tokens[2:], strict=False):
        form = forms.get(token) or getattr(token, rules["case"])()
        if before in rules["capital_after"] and form.islower():
            form = form[0].title() + form[1:]
        form = forms.get(f"{before} {token} {after}") or forms.get(f"{before} {token}") or form
        tight = token in rules["tight_before"] or before in rules["tight_after"]
        tight = tight or not before or bool(re.search(rules["no_space"], before[-1] + token[0]))
        written[owner] += rules["gaps"].get(f"{before} {token}", "" if tight else " ") + form
    text = "".join(written)
    closing = rules["closing"] if text and not re.search(rules["closed"], text) else ""
    return text + closing, [word.lstrip() for word in written]


def read_photo(path: str) -> Image.Image:
    """The photo as a viewer shows it: upright, in 8-bit sRGB, transparency on white."""
    photo: Image.Image = Image.open(path, formats=FORMATS)
    photo.load()
    with contextlib.suppress(Exception):  # damaged EXIF
        ImageOps.exif_transpose(photo, in_place=True)
    profile = photo.info.get("icc_profile")
    if photo.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(photo, dtype=np.float32))
        ranges = [65535] if photo.mode.startswith("I;16") else [1, 255, 65535]
        white = next((top for top in ranges if values.max() <= top), values.max())
        photo = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    alpha = photo.convert("RGBA").getchannel("A") if photo.has_transparency_data else None
    photo = photo.convert({"CMYK": "CMYK", "1": "L", "L": "L", "LA": "L"}.get(photo.mode, "RGB"))
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # a damaged profile
            spaces = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            photo = ImageCms.buildTransform(*spaces, photo.mode, "RGB").apply(photo)
    photo = photo.convert("RGB")
    return Image.composite(photo, Image.new("RGB", photo.size, "white"), alpha) if alpha else photo


def main() -> int:
    """Returns 1 if a photo could not be read."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photos", nargs="+", metavar="PHOTO")
    parser.add_argument("--boxes", action="store_true", help="print JSON lines, with boxes")
    args, status = parser.parse_args(), 0
    try:
        captioner = Captioner(args.folder)
    except Exception as error:  # ONNX Runtime's have no other base
        parser.error(f"cannot load the export {args.folder}: {error}")
    for path in args.photos:
        try:
            photo = read_photo(path)
        except Exception as error:  # decoders raise all kinds on damaged files
            print(f"cannot read {path}: {error}", file=sys.stderr)
            status = 1
            continue
        result = captioner(photo)
        print(json.dumps({"file": path} | result) if args.boxes else f"{path}: {result['caption']}")
    return status


if __name__ == "__main__":
    sys.exit(main())
