"""The time and memory that COCO-sized annotations take, with generated files. Linux only."""

import io
import json
import multiprocessing
import random
import resource
import time
from pathlib import Path

from PIL import Image

from detcap.engine.setup import load_config
from detcap.engine.trainer import CaptionTrainer
from detcap.evaluation.leaks import find_leaks

IMAGES, CAPTIONS, BOXES = 123_287, 617_000, 900_000
# As in COCO, whose polygons are most of its instances file.
_POLYGON_POINTS, _CAPTION_WORDS = 28, 11


def write_annotations(folder: Path, share: float) -> None:
    """Captions, instances and tiny photos, for this share of COCO's size."""
    rng, count = random.Random(0), round(IMAGES * share)
    (folder / "images").mkdir()
    images, photo = [], io.BytesIO()
    Image.new("RGB", (64, 48)).save(photo, "JPEG")
    for i in range(count):
        path = folder / "images" / f"{i:012}.jpg"
        path.write_bytes(photo.getvalue() + b"%06d" % i)  # copies would count as leaks
        images.append({"id": i, "file_name": path.name, "height": 48, "width": 64})
    words = [f"w{i}" for i in range(10_000)]

    def caption(i: int) -> dict[str, object]:
        return {"caption": " ".join(rng.choices(words, k=_CAPTION_WORDS))}

    def box(i: int) -> dict[str, object]:
        polygon = [rng.randrange(10_000, 64_000) / 100 for _ in range(2 * _POLYGON_POINTS)]
        shape = {"bbox": [x / 20 for x in polygon[:4]], "area": polygon[4], "iscrowd": 0}
        return {"segmentation": [polygon], "category_id": i % 80, **shape}

    categories = [{"id": i, "name": words[i]} for i in range(80)]
    for name, total, make in ("captions", CAPTIONS, caption), ("instances", BOXES, box):
        with open(folder / f"{name}.json", "w") as file:
            file.write(json.dumps({"images": images, "categories": categories})[:-1])
            for i in range(round(total * share)):
                entry = json.dumps({"id": i, "image_id": i % count, **make(i)})
                file.write(("," if i else ', "annotations": [') + entry)
            file.write("]}")


def measure(folder: Path, workers: int, images: int) -> dict[str, float]:
    """In a fresh process, build the R101's trainer and draw `images` from its loader."""
    files = {"IMAGES": "images", "CAPTIONS": "captions.json", "INSTANCES": "instances.json"}
    options = {
        "DATASETS.ROOT": str(folder),
        "DATASETS.DECLARE": [files | {"NAME": part, "PART": part} for part in ("train", "val")],
        "DATASETS.TRAIN": ("train",),
        "DATASETS.TEST": ("val",),
        "DATALOADER.NUM_WORKERS": workers,
        "INPUT.MIN_SIZE_TRAIN": (48,),
        "MODEL.WEIGHTS": "",
        "MODEL.DEVICE": "cpu",
        "MODEL.CAPTION.WORD_VECTORS": "",
        "OUTPUT_DIR": str(folder / "output"),
    }
    result = {"CPU seconds of imports": time.process_time()}
    cfg = load_config("nbt_R101.yaml", [x for pair in options.items() for x in map(str, pair)])
    trainer = CaptionTrainer(cfg)
    trainer._record_training_images()  # as `before_train` does
    batches = iter(trainer._trainer.data_loader)
    result["CPU seconds in all, until the first step"] = started = time.process_time()
    find_leaks(cfg, "val", trainer.checkpointer.provenance)
    result["CPU seconds to count an evaluation's leaks"] = time.process_time() - started
    for _ in range(images // cfg.SOLVER.IMS_PER_BATCH):
        next(batches)
    result["peak GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    own = [_private_bytes(worker.pid) for worker in multiprocessing.active_children()]
    return result | {"GB of each worker's own": max(own, default=0) / 1e9}


def _private_bytes(pid: int | None) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Private_"))
