"""Measure the peak memory of `detcap caption --files-from`, with given boxes. Linux only.

So that long lists take minutes, the photos have 16x16 pixels, and the model is `layout` shrunk to
one untrained layer that writes two words.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

OUTPUTS = "--jsonl", "out.jsonl", "--csv", "out.csv", "--overwrite"


def save_model(folder: str) -> None:
    """Runs in a process of its own, since a child's peak counts its parent's."""
    from detectron2.modeling import build_model

    from detcap import CaptionCheckpointer
    from detcap.checkpoint.export import stored_config
    from detcap.modeling.stored_language import language_for

    cfg = stored_config("layout")
    options = cfg.MODEL.CAPTION
    options.LANGUAGE, options.HEADS = language_for(cfg).to_json(), ["NBT"]
    options.MAX_LENGTH, options.BEAM_SIZE, options.REGIONS.MAX_PER_IMAGE = 2, 1, 3
    options.DECODER.LAYERS, options.DECODER.HIDDEN_DIM, options.DECODER.ATTENTION_HEADS = 1, 16, 1
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS, cfg.INPUT.MIN_SIZE_TEST = "cpu", "", 0
    model, options.LANGUAGE = build_model(cfg), ""  # the weights hold it
    CaptionCheckpointer(model, folder, cfg=cfg).save("tiny")


def write_photos(folder: Path, count: int) -> None:
    """The photos, their list, and three boxes for each in COCO's results format."""
    Image.linear_gradient("L").resize((16, 16)).save(folder / "one.jpg")
    content = (folder / "one.jpg").read_bytes()
    with open(folder / "list.txt", "w") as names, open(folder / "boxes.json", "w") as boxes:
        for number in range(count):
            (path := folder / f"{number // 1000}/{number:012}.jpg").parent.mkdir(exist_ok=True)
            path.write_bytes(content + b"%d" % number)  # so that each has its own hash
            print(path, file=names)
            for i in 1, 2, 3:
                box = {"image_id": number, "label": "dog", "bbox": [i, i, 4 * i, 9], "score": 0.9}
                boxes.write(("," if boxes.tell() else "[") + json.dumps(box))
        boxes.write("]")


def measure(folder: Path, *options: str) -> str:
    """Run the command, and describe what it took."""
    command = sys.executable, "-m", "detcap_cli", "caption", "--files-from", "list.txt"
    fixed = "--detections", "boxes.json", "--device", "cpu", "--precision", "fp32", *OUTPUTS
    start, process = time.perf_counter(), subprocess.Popen([*command, *fixed, *options], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("detcap caption failed")
    with open(folder / "out.jsonl") as file:
        records = sum(1 for _ in file)
    seconds = time.perf_counter() - start
    return f"{records:,} records, {usage.ru_maxrss / 1024:.0f} MB, {seconds:.0f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[10_000, 100_000])
    counts = parser.parse_args().counts
    with tempfile.TemporaryDirectory() as root:
        saver = multiprocessing.get_context("spawn").Process(target=save_model, args=(root,))
        saver.start()
        saver.join()
        model = "--weights", f"{root}/tiny.pth", "--workers", "1", "--batch-size", "64"
        for count in counts:
            write_photos(folder := Path(tempfile.mkdtemp(dir=root)), count)
            print(f"first run: {measure(folder, *model)}", flush=True)
            print(f"--resume:  {measure(folder, *model, '--resume')}", flush=True)
