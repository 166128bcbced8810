"""Bottom-up region features (Anderson et al., 2018): TSV files, or one `.npz` for each image."""

import base64
import functools
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detcap.data.matching import Reference, match_photos
from detcap.structures import Record
from detcap.utils.reading import id_key
from detcap.utils.store import cached, stamp_of

_FEATURES = "features", "feat", "x"
_BOXES = "boxes", "bbox"


class Place(NamedTuple):
    """Where an image's features are."""

    path: str
    offset: int | None = None  # of its line in a TSV


class StoredRegions(NamedTuple):
    """One image's regions, as a file has them."""

    features: np.ndarray  # (N, channels)
    boxes: np.ndarray | None  # (N, 4) corners in pixels
    size: tuple[int, int] | None  # height and width


class RegionFiles:
    """Knows which file or line has each image. Features stay on the disk until they are read."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._where = ", ".join(paths)
        self._places: dict[Reference, Place] = {}
        for path in paths:
            if os.path.isdir(path):
                files = sorted(Path(path).rglob("*.npz"))
                self._places |= {Reference(id_key(x.stem)): Place(str(x)) for x in files}
            else:
                self._places |= {Reference(x): Place(path, at) for x, at in _line_starts(path)}

    def locate(self, records: Sequence[Record], name: str) -> list[Place]:
        """The place of each of a data set's records."""
        positions = match_photos(self._places, records, self._where)
        places = {position: self._places[reference] for reference, position in positions.items()}
        if missing := [x["image_id"] for i, x in enumerate(records) if i not in places]:
            raise ValueError(
                f"{self._where} has no features of {len(missing)} of the {len(records)} images of "
                f"data set {name!r}, such as {missing[0]!r}; add to DATASETS.REGION_FEATURES"
            )
        return [places[i] for i in range(len(records))]


def _line_starts(path: str) -> list[tuple[Any, int]]:
    """Each image's id and offset. They are kept between runs, since the file is read through."""

    def read() -> list[tuple[Any, int]]:
        starts, offset = [], 0
        with open(path, "rb", buffering=2**20) as file:
            for line in file:
                key, tab, _ = line[:300].partition(b"\t")
                if line.strip() and not tab:
                    raise ValueError(f"{path} is not an unpacked TSV file of region features")
                if tab and key not in (b"image_id", b"img_id"):
                    starts.append((id_key(key.decode("utf-8-sig", "replace")), offset))
                offset += len(line)
        return starts

    return cached(lambda: ["lines", stamp_of(path)], read)


def open_region_files(paths: Sequence[str]) -> RegionFiles:
    """`RegionFiles`, indexed once in a process."""
    for path in paths:
        if not os.path.exists(path):
            raise FileNotFoundError(f"DATASETS.REGION_FEATURES: {path} does not exist")
    return _open_once(tuple((path, os.stat(path).st_mtime_ns) for path in paths))


@functools.lru_cache(maxsize=2)
def _open_once(stamped: tuple[tuple[str, int], ...]) -> RegionFiles:
    return RegionFiles([path for path, _ in stamped])


def read_regions(place: Place, channels: int) -> StoredRegions:
    """One image's regions, which must have features of this width."""
    where = place.path if place.offset is None else f"{place.path}: the line at byte {place.offset}"
    try:
        found = _from_npz(place.path, channels) if place.offset is None else _from_line(place)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{where} holds no whole region features: {error}") from None
    features, boxes, _ = found
    if features.ndim != 2 or features.shape[1] != channels:
        raise ValueError(
            f"{where} has features of shape {features.shape}, and MODEL.CAPTION.REGIONS.CHANNELS "
            f"is {channels}; set that to their width"
        )
    if boxes is not None and boxes.shape != (len(features), 4):
        raise ValueError(f"{where} has {len(features)} features but boxes of shape {boxes.shape}")
    if not np.isfinite(features).all() or (boxes is not None and not np.isfinite(boxes).all()):
        raise ValueError(f"{where} has values that are not finite")
    return found


def _from_line(place: Place) -> StoredRegions:
    with open(place.path, "rb", buffering=2**19) as file:
        file.seek(place.offset or 0)
        cells = file.readline().strip().split(b"\t")
    if len(cells) not in (6, 10):
        raise ValueError(
            "its columns must be image_id, image_w, image_h, num_boxes, boxes, features"
        )
    first, second, count = int(cells[1]), int(cells[2]), int(cells[-3])
    # Python 3 ports of the extractor write b'...'.
    texts = (x[2:-1] if x.startswith(b"b'") else x for x in cells[-2:])
    boxes, features = (np.frombuffer(base64.b64decode(x), "<f4").reshape(count, -1) for x in texts)
    # LXMERT's files, with ten columns, put the height first.
    return StoredRegions(features, boxes, (first, second) if len(cells) == 10 else (second, first))


def _from_npz(path: str, channels: int) -> StoredRegions:
    with np.load(path) as file:

        def first(keys: Sequence[str]) -> Any:
            return next((file[key] for key in keys if key in file), None)

        features, boxes = first(_FEATURES), first(_BOXES)
        height, width = first(["image_h", "img_h"]), first(["image_w", "img_w"])
    if features is None:
        raise ValueError(f"it needs an array called {' or '.join(_FEATURES)}")
    if features.ndim == 2 and len(features) == channels != features.shape[1]:
        features = features.T
    size = None if height is None or width is None else (int(height.item()), int(width.item()))
    return StoredRegions(features, boxes, size)
