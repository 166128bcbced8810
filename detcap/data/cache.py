"""A frozen detector's output on disk: each photo's feature map and detections.

Format 1 is a folder. `cache.json` has the version and the settings that the contents depend on.
Each writer appends to a `.data` file of its own, and then a row of `_ROW` to the `.index` file
of the same name. An entry is the map as (height, width, channels) fp16, followed by one fp32
row of x0, y0, x1, y1, score and label per detection.

Format 2, the compact one, differs only in the map. It has each channel's lowest value and then
each channel's step, in fp16, and then the cells in the same order as 0 to 3 steps above the
lowest: four to a byte, the first in the low bits.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from ..structures import Precomputed
from ..utils.files import check_version, write_whole
from ..utils.store import cached, stamp_of
from .photos import UnreadablePhoto, photo_bytes

FORMAT_VERSION = 2
_SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)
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
    """Each photo's feature map and detections, in a folder that is opened or started.

    Args:
        folder: where the files lie.
        settings: all that the entries depend on. A cache with other settings is refused.
        compact: whether it has format 2.
    """

    def __init__(self, folder: str, settings: dict[str, Any], compact: bool = False) -> None:
        self.folder, self.compact = Path(folder), compact
        self.folder.mkdir(parents=True, exist_ok=True)
        path, settings = self.folder / "cache.json", json.loads(json.dumps(settings))
        if not path.exists():
            if any(self.folder.glob("*.index")):
                raise ValueError(f"{path} is gone; delete the feature cache {folder}")
            with write_whole(path) as file:
                file.write(json.dumps({"version": 1 + compact, "settings": settings}).encode())
        try:
            stored = json.loads(path.read_text())
            version, theirs = stored["version"], stored["settings"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged; delete the feature cache {folder}") from None
        check_version(path, "feature cache", version, FORMAT_VERSION)
        # Only keys that both know, since Detectron2's releases differ in theirs.
        changed = [key for key in settings if theirs.get(key, settings[key]) != settings[key]]
        if changed := changed + ["MODEL.CAPTION.COMPACT_CACHE"] * (version != 1 + compact):
            raise ValueError(
                f"the feature cache {folder} was made with other {', '.join(changed)}; delete it, "
                "or set MODEL.CAPTION.FEATURE_CACHE to another folder"
            )
        self.reload()

    def reload(self) -> None:
        """Read the index again, for other writers' entries. Any that is cut short is skipped."""
        self._files, tables = [], [np.zeros(0, _ROW)]
        for index in sorted(self.folder.glob("*.index")):
            data, content = index.with_suffix(".data"), index.read_bytes()
            rows = np.frombuffer(content, _ROW, len(content) // _ROW.itemsize)
            ends = rows["offset"] + self.entry_bytes(rows["shape"], rows["detections"])
            tables.append(rows[ends <= (data.stat().st_size if data.exists() else -1)])
            self._files.append(data)
        rows = np.concatenate(tables)
        order = rows["key"].argsort()
        # Arrays, not a dict, so that loader workers share them.
        self._rows, self._keys = rows[order], rows["key"][order]
        self._file_of = np.repeat(np.arange(len(tables)) - 1, list(map(len, tables)))[order]

    def entry_bytes(self, shape: np.ndarray, detections: Any) -> Any:
        """The size of entries whose maps have these (..., 3) heights, widths and channels."""
        values = shape.astype(np.int64).prod(-1)
        of_map = 4 * shape[..., 2] + (values + 3) // 4 if self.compact else 2 * values
        return of_map + 24 * detections

    def __contains__(self, photo: str) -> bool:
        return self._find(photo) is not None

    def lacking(self, photos: list[str]) -> list[str]:
        """The photos that are not in the cache. Only the first start reads all their bytes."""
        keys = cached(
            lambda: ["photo keys", photos, *map(stamp_of, photos)], lambda: list(map(_key, photos))
        )
        known = set(self._keys.tolist())
        return [photo for photo, key in zip(photos, keys, strict=True) if key not in known]

    def read(self, photo: str) -> tuple[Precomputed, Size]:
        """What was detected in a photo, and the photo's own height and width."""
        position = self._find(photo)
        if position is None:
            raise KeyError(photo)
        _, offset, shape, count, resized, original = self._rows[position].item()
        path, end = self._files[self._file_of[position]], int(self.entry_bytes(shape, 0))
        entry = np.fromfile(path, np.uint8, end + 24 * count, offset=offset)
        cells = _unpack(entry[:end], shape) if self.compact else entry[:end].view("<f2")
        rows = torch.from_numpy(entry[end:].copy().view("<f4")).view(count, 6)
        instances = Instances(
            tuple(resized.tolist()),
            pred_boxes=Boxes(rows[:, :4]),
            scores=rows[:, 4],
            pred_classes=rows[:, 5].long(),
        )
        feature = torch.from_numpy(cells).view(*shape).permute(2, 0, 1)
        return Precomputed(feature, instances), tuple(original.tolist())

    @contextmanager
    def writer(self) -> Iterator[Callable[[str, Precomputed, Size], None]]:
        """Gives `add(photo, detected, original size)`. Many processes may write at once."""
        stem = self.folder / uuid.uuid4().hex
        with open(f"{stem}.data", "xb") as data, open(f"{stem}.index", "xb") as index:

            def add(photo: str, detected: Precomputed, original: Size) -> None:
                assert detected.feature is not None
                cells, found = detected.feature.permute(1, 2, 0).half().cpu(), detected.instances
                if not cells.isfinite().all():
                    raise ValueError(f"the features of {photo} do not fit the cache's fp16")
                columns = found.pred_boxes.tensor, found.scores, found.pred_classes
                rows = torch.column_stack([x.float() for x in columns]).cpu()
                row = _key(photo), data.tell(), cells.shape, len(rows), found.image_size, original
                data.write(_pack(cells) if self.compact else cells.numpy().astype("<f2").tobytes())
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


def _pack(cells: torch.Tensor) -> bytes:
    """A map in format 2. Pooling a region averages most of the rounding away."""
    values = cells.flatten(0, 1).float()
    low = values.amin(0)
    step = ((values.amax(0) - low) / 3).half().float()
    levels = ((values - low) / step.clamp(min=1e-12)).round().clamp(0, 3).byte().numpy().ravel()
    fours = np.pad(levels, (0, -len(levels) % 4)).reshape(-1, 4) << _SHIFTS
    packed = fours[:, 0] | fours[:, 1] | fours[:, 2] | fours[:, 3]
    return torch.stack([low, step]).numpy().astype("<f2").tobytes() + packed.tobytes()


def _unpack(entry: np.ndarray, shape: np.ndarray) -> np.ndarray:
    height, width, channels = shape.tolist()
    low, step = torch.from_numpy(entry[: 4 * channels].view("<f2")).view(2, channels).float()
    levels = np.stack([entry[4 * channels :] >> shift & 3 for shift in _SHIFTS], 1).ravel()
    cells = torch.from_numpy(levels[: height * width * channels]).view(height * width, channels)
    return (cells * step).add_(low).half().numpy()


def _key(photo: str) -> bytes:
    """From the file's bytes, so that a moved photo is found and an edited one is not."""
    try:
        return hashlib.sha256(photo_bytes(photo)).hexdigest()[:32].encode()
    except UnreadablePhoto:
        return b""  # no entry has it, and whoever then opens the photo reports why
