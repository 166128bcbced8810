"""A frozen detector's output on disk: each photo's feature map and detections.

Format 1 is a folder. `cache.json` has the version and the settings that the contents depend on.
Each writer appends to a `.data` file of its own, and then a row of `_ROW` to the `.index` file
of the same name. An entry is the map as (height, width, channels) fp16, followed by one fp32
row of x0, y0, x1, y1, score and label per detection.
"""

import hashlib
import json
import mmap
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from ..structures import Detected
from ..utils.files import check_version, write_whole
from ..utils.reading import local_path

FORMAT_VERSION = 1
_ROW = np.dtype(
    [
        ("key", "S32"),
        ("offset", "<i8"),
        ("shape", "<i4", 3),
        ("detections", "<i4"),
        ("resized", "<i4", 2),
        ("original", "<i4", 2),
    ]
)
Size = tuple[int, int]


class FeatureCache:
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        """Open or start a cache. One that was made with other settings is refused."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        path, settings = self.folder / "cache.json", json.loads(json.dumps(settings))
        if not path.exists():
            if any(self.folder.glob("*.index")):
                raise ValueError(f"{path} is gone; delete the feature cache {folder}")
            with write_whole(path) as file:
                file.write(json.dumps({"version": FORMAT_VERSION, "settings": settings}).encode())
        try:
            stored = json.loads(path.read_text())
            version, theirs = stored["version"], stored["settings"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged; delete the feature cache {folder}") from None
        check_version(path, "feature cache", version, FORMAT_VERSION)
        # Only keys that both know, since Detectron2's releases differ in theirs.
        if changed := [key for key in settings if theirs.get(key, settings[key]) != settings[key]]:
            raise ValueError(
                f"the feature cache {folder} was made with other {', '.join(changed)}; delete it, "
                "or set MODEL.CAPTION.FEATURE_CACHE to another folder"
            )
        self.reload()

    def reload(self) -> None:
        """Take in what has been written since. Rows that a kill cut short are passed over."""
        self._files, tables = [], [np.zeros(0, _ROW)]
        for index in sorted(self.folder.glob("*.index")):
            data, content = index.with_suffix(".data"), index.read_bytes()
            rows = np.frombuffer(content, _ROW, len(content) // _ROW.itemsize)
            ends = rows["offset"] + 2 * rows["shape"].prod(-1) + 24 * rows["detections"]
            tables.append(rows[ends <= (data.stat().st_size if data.exists() else -1)])
            self._files.append(data)
        rows = np.concatenate(tables)
        order = rows["key"].argsort()
        # Arrays, not a dict, so that loader workers share them.
        self._rows, self._keys = rows[order], rows["key"][order]
        self._file_of = np.repeat(np.arange(len(tables)) - 1, list(map(len, tables)))[order]

    def __contains__(self, photo: str) -> bool:
        return self._find(photo) is not None

    def read(self, photo: str) -> tuple[Detected, Size]:
        """What was detected in a photo, and the photo's own height and width."""
        position = self._find(photo)
        if position is None:
            raise KeyError(photo)
        _, offset, shape, count, resized, original = self._rows[position].item()
        with open(self._files[self._file_of[position]], "rb") as file:
            start = offset - offset % mmap.ALLOCATIONGRANULARITY
            end = offset + 2 * int(shape.prod())
            length = end + 24 * count - start
            with mmap.mmap(file.fileno(), length, offset=start, access=mmap.ACCESS_READ) as view:
                cells = np.frombuffer(view, "<f2", shape.prod(), offset - start).copy()
                rows = torch.tensor(np.frombuffer(view[end - start :], "<f4")).view(-1, 6)
        instances = Instances(
            tuple(resized.tolist()),
            pred_boxes=Boxes(rows[:, :4]),
            scores=rows[:, 4],
            pred_classes=rows[:, 5].long(),
        )
        feature = torch.from_numpy(cells).view(*shape).permute(2, 0, 1)
        return Detected(feature, instances), tuple(original.tolist())

    @contextmanager
    def writer(self) -> Iterator[Callable[[str, Detected, Size], None]]:
        """Gives `add(photo, detected, original size)`. Many processes may write at once."""
        stem = self.folder / uuid.uuid4().hex
        with open(f"{stem}.data", "xb") as data, open(f"{stem}.index", "xb") as index:

            def add(photo: str, detected: Detected, original: Size) -> None:
                cells, found = detected.feature.permute(1, 2, 0).half().cpu(), detected.instances
                if not cells.isfinite().all():
                    raise ValueError(f"the features of {photo} do not fit the cache's fp16")
                columns = found.pred_boxes.tensor, found.scores, found.pred_classes
                rows = torch.column_stack([x.float() for x in columns]).cpu()
                row = _key(photo), data.tell(), cells.shape, len(rows), found.image_size, original
                data.write(cells.numpy().astype("<f2").tobytes())
                data.write(rows.numpy().astype("<f4").tobytes())
                data.flush()
                os.fsync(data.fileno())
                index.write(np.array([row], _ROW).tobytes())
                index.flush()

            yield add

    def _find(self, photo: str) -> int | None:
        key = _key(photo)
        position = int(self._keys.searchsorted(key))
        return position if position < len(self._keys) and self._keys[position] == key else None


def _key(photo: str) -> bytes:
    """From the file's bytes, so that a moved photo is found and an edited one is not."""
    with open(local_path(photo), "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()[:32].encode()
