"""The user's photos, split in two and passed through the detector once."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode

from ..batching.images import Input
from ..data.mapper import CachedMapper
from ..data.photos import UnreadablePhoto, is_readable
from ..data.readers.results import category_names, load_detections
from ..data.readers.sources import load_dataset
from ..data.splits import own_split
from ..engine.caching import cache_photos
from ..modeling.base import CaptionModel
from ..structures import Record
from ..text.language import Language
from ..utils.reading import id_key

logger = logging.getLogger(__name__)

_FEWEST = 4


class Photos(Sequence[Input]):
    """Records as a model's inputs, read from the feature cache when they are asked for."""

    def __init__(self, records: list[Record], mapper: CachedMapper) -> None:
        self.records, self._mapper = records, mapper

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        return self._mapper(self.records[index])

    def chosen(self, positions: Sequence[int]) -> "Photos":
        """Those at these positions."""
        return Photos([self.records[i] for i in positions], self._mapper)


def read_parts(
    language: Language, images: str, captions: str, instances: str | None, detections: str | None
) -> tuple[list[Record], list[Record]]:
    """The captioned records to train on, and those to hold back."""
    records = load_dataset(captions, images, instances, language.class_names).records
    records = [x for x in records if any(map(language.tokenize, x.get("captions", ())))]
    if len(records) < _FEWEST:
        raise ValueError(
            f"{captions} has captions of {len(records)} photos; give {_FEWEST} or more"
        )
    if detections:
        names = category_names(language.class_names, language.category_ids)
        found = load_detections(detections, names, records)
        if not any(id_key(x["image_id"]) in found for x in records):
            raise ValueError(f"{detections} names none of the photos of {captions}")
        records = [x | {"detections": found.get(id_key(x["image_id"]), [])} for x in records]
    # A fifth of a small set, since a tenth would tell little; a tenth of a large one.
    split = own_split(records, is_readable, share=min(0.2, max(0.1, 100 / len(records))))
    train, held_back = (split.select(records, part) for part in ("train", "val"))
    if not held_back:
        raise FileNotFoundError(
            f"none of the photos of {captions} can be read, such as {records[0]['file_name']}; "
            "check --images"
        )
    return train, held_back


def cached_parts(cfg: CfgNode, model: CaptionModel, *parts: list[Record]) -> list[Photos]:
    """Each part's photos that can be read."""
    records = [record for part in parts for record in part]
    present = [x for x in records if os.path.isfile(x["file_name"])]
    mapper = CachedMapper(cfg, True, cache_photos(cfg, model, present, "detections" in records[0]))
    faults: list[str] = []

    def is_usable(record: Record) -> bool:
        try:
            if not os.path.isfile(record["file_name"]):
                raise UnreadablePhoto(f"{record['file_name']} does not exist")
            model.branch.request_encoder.read(mapper(record))
        except UnreadablePhoto as error:
            faults.append(str(error))
            return False
        return True

    usable = [Photos(list(filter(is_usable, part)), mapper) for part in parts]
    if faults:
        message = (
            f"{len(faults)} of the {len(records)} photos cannot be used; the first: {faults[0]}"
        )
        if 2 * len(faults) > len(records) or not all(usable):
            raise ValueError(f"{message}. `detcap check` lists them.")
        logger.warning("%s. Going on with the others.", message)
    return usable
