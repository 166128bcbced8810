"""The user's photos: read, split in two, and passed through the detector once."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from tqdm import tqdm

from ..batching.images import Input
from ..data.mapper import CachedMapper, CaptionMapper
from ..data.photos import UnreadablePhoto, is_readable, read_photo
from ..data.readers import Keys, category_names, load_dataset, load_detections
from ..data.splits import own_split
from ..data.vocabulary import check_spacing
from ..engine.caching import cache_photos
from ..modeling.base import CaptionModel
from ..predict.objects.finder import ObjectFinder
from ..structures import Record
from ..text.language import Language
from ..text.names import Names
from ..text.tokenizer import written
from ..utils.files import file_digest
from ..utils.reading import id_key
from ..utils.stored import read_stored
from .style import takes_spelling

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

    def at(self, positions: Sequence[int]) -> "Photos":
        """Those at these positions."""
        return Photos([self.records[i] for i in positions], self._mapper)


class RecordInputs(HookBase):
    """Stores a hash of a run's photos and captions in its checkpoints, to check a resume by.

    Args:
        parts: the training records, and the validation records.
    """

    def __init__(self, *parts: Sequence[Record]) -> None:
        content = [
            sorted((file_digest(x["file_name"]) or "", sorted(x.get("captions", ()))) for x in part)
            for part in parts
        ]
        self._digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def check(self, checkpoint: str) -> None:
        """Refuse to resume a run that had other inputs. The first releases stored no hash."""
        if read_stored(checkpoint).get("detcap", {}).get("inputs", self._digest) != self._digest:
            raise ValueError(
                f"cannot resume: the run in {os.path.dirname(checkpoint)} had other photos or "
                "captions; leave out --resume to start anew"
            )

    def before_train(self) -> None:
        self.trainer.checkpointer.provenance["inputs"] = self._digest


def read_parts(
    language: Language,
    *,
    images: str,
    captions: str,
    instances: str | None,
    detections: str | None,
    classes: str | None,
    keys: Keys,
) -> tuple[list[Record], list[Record]]:
    """The captioned records to train on, and those to validate on.

    Args:
        language: that of the model to fine-tune.
        images, captions, instances, detections, classes, keys: the options of `detcap fit`.
    """
    records = load_dataset(captions, images, instances, language.class_names, keys=keys).records
    records = [x for x in records if any(map(language.words, x.get("captions", ())))]
    if len(records) < _FEWEST:
        raise ValueError(
            f"{captions} has captions of {len(records)} photos; give {_FEWEST} or more"
        )
    way_out = "train new heads, with --detector-config and a MODEL.CAPTION.TOKENIZER of your own"
    tokenize = written if takes_spelling(language) else language.tokenize
    check_spacing((text for x in records for text in x["captions"]), tokenize, way_out)
    if detections:
        names = category_names(language.class_names, language.category_ids)
        found = load_detections(detections, names, records, classes)
        if not any(id_key(x["image_id"]) in found for x in records):
            raise ValueError(f"{detections} names none of the photos of {captions}")
        records = [x | {"detections": found.get(id_key(x["image_id"]), [])} for x in records]
    # A fifth of a small set, since a tenth would tell little; a tenth of a large one.
    split = own_split(records, is_readable, share=min(0.2, max(0.1, 100 / len(records))))
    train, val = (split.select(records, part) for part in ("train", "val"))
    if not val:
        raise FileNotFoundError(
            f"none of the photos of {captions} can be read, such as {records[0]['file_name']}; "
            "check --images"
        )
    return train, val


def with_objects(
    cfg: CfgNode, model: CaptionModel, names: Names, *parts: list[Record]
) -> list[list[Record]]:
    """Each part's records with "detections", as `detcap caption --objects` would find them.

    Args:
        cfg: the model's.
        model: its detector gives the boxes of its own classes.
        names: the further things to look for.
        parts: lists of records.
    """
    finder, mapper = ObjectFinder(model), CaptionMapper(cfg, is_train=False)
    searches = model.branch.searches(heads=list(model.caption_heads)[:1])
    finder.prepare(names, searches)
    nothing = dict.fromkeys(["detections", "threshold", "guides", "required"])

    def completed(record: Record) -> Record:
        try:
            item, photo = nothing | mapper(record), read_photo(record["file_name"])
        except UnreadablePhoto:  # it is reported with the others that cannot be used
            return record | {"detections": []}
        item, _ = finder.complete(item, photo, names, searches)
        if item["detections"] is None:
            found = model.caption([item], searches)[0]["instances"].to("cpu")
            item["detections"] = found[found.pred_boxes.nonempty()]
        return record | {key: item[key] for key in ("detections", "required", "guides")}

    with inference_context(model):
        bars = (tqdm(part, "Objects", leave=False, disable=None) for part in parts)
        return [list(map(completed, bar)) for bar in bars]


def cached_parts(cfg: CfgNode, model: CaptionModel, *parts: list[Record]) -> list[Photos]:
    """Pass the photos through the detector, and give those of each part that can be read.

    Args:
        cfg: names the feature cache.
        model: has the frozen detector.
        parts: lists of records.
    """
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
