"""Give a model its list of names, and save it as OUTPUT_DIR/with_namer.pth.

It takes the arguments of main.py. The namer's nine numbers are fitted to DATASETS.TRAIN.
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import default_argument_parser
from fitting import logistic_regression, start
from simulated_features import read_photos, training_photos
from torch import Tensor

from detcap import Language
from detcap.data.cache import FeatureCache
from detcap.data.layouts import true_boxes
from detcap.modeling.encoders.siglip import SiglipTexts
from detcap.modeling.namer import Namer
from detcap.structures import Record, Regions
from detcap.text.names import read_names

logger = logging.getLogger("detcap")

_PHOTOS_FOR_REGIONS = 1000


def listed_names(language: Language) -> dict[str, str]:
    """LVIS's names, the lexicon's and those of names.txt, each with what is said for it."""
    lines = Path(__file__).with_name("names.txt").read_text(encoding="utf-8").splitlines()
    entries = [x.split("=") for line in lines if line[:1] not in "#" for x in line.split(",")]
    own = {entry[0].strip(): entry[-1].strip() for entry in entries}
    names = [thing[0].lower() for thing in read_names("lvis")]
    listed = {name: own.get(name, name) for name in [*names, *filter(None, own.values())]}
    # The lexicon's other names, such as "kitty", speak for their class.
    lexicon = language.lexicon
    return {x.singular: lexicon.own_name(x.category).singular for x in lexicon.names} | listed


def name_examples(namer: Namer, records: Sequence[Record], photos: Tensor) -> tuple[Tensor, Tensor]:
    """For photos whose best name is of no class: its evidence, and whether a caption has it."""
    names, evidence, _ = namer.name_features(photos)
    rows = ((namer.categories[names] < 0) & (namer.says[names] == names)).nonzero()[:, 0].tolist()
    texts = (" " + " ".join(records[i]["captions"]).lower() for i in rows)
    heads = (namer.names[names[i]].split()[-1] for i in rows)
    return evidence[rows], torch.tensor([f" {x}" in y for x, y in zip(heads, texts, strict=True)])


def region_examples(model: Any, stored: Tensor, record: Record) -> tuple[Tensor, Tensor] | None:
    """For a photo whose best name is a class's: each true box's evidence, and whether it is one.

    That class is held out. Its boxes get the other class that fits them best, as from a detector.
    """
    namer, maps = model.caption_namer, stored[None].float()
    whole = model.encoder.pool(maps)
    name, *_ = namer.name_features(whole)
    boxes, labels = map(torch.from_numpy, true_boxes(record))
    if not (held_out := labels == namer.categories[name]).any() or namer.forms[name, 0] < 0:
        return None
    boxes = (boxes / torch.tensor([record["width"], record["height"]] * 2)).float()[None]
    features = model.encoder.pool(maps, boxes)
    fits = features[0] @ namer.vectors[namer.class_rows].T
    wrong = fits.index_fill(1, namer.categories[name], -1).argmax(1)
    labels, unused = torch.where(held_out, wrong, labels)[None], torch.zeros(0)
    regions = Regions(features, boxes, unused, labels, unused, unused, whole[:, None])
    return namer.region_features(regions, name)[0], held_out


def fit(model: Any, cache: FeatureCache, records: Sequence[Record]) -> None:
    """Embed the names, and fit the namer to captioned photos with true boxes."""
    namer, names = model.caption_namer, listed_names(model.language)
    if namer is None or namer.count != len(names):
        raise ValueError(f"set MODEL.CAPTION.NAMER.COUNT to {len(names)}")
    dtype = model.execution.dtype(model.device, training=False)
    vectors = SiglipTexts(model.encoder.reference, dtype).embed(list(names))
    namer.set_names(list(names), vectors, list(names.values()))
    namer.scale.fill_(model.encoder.logit_scale)

    records = [x for x in records if x.get("captions") and x["file_name"] in cache]
    evidence, right = name_examples(namer, records, read_photos(model, cache, records)[1])
    namer.of_name.copy_(logistic_regression(evidence, right))
    logger.info("From %d photos, a name's weights are %s", len(right), namer.of_name.tolist())

    some = records[:: max(1, len(records) // _PHOTOS_FOR_REGIONS)]
    stored: Any = (cache.read(x["file_name"])[0].feature for x in some)
    examples = filter(None, map(region_examples, [model] * len(some), stored, some))
    evidence, right = map(torch.cat, zip(*examples, strict=True))
    namer.of_region.copy_(logistic_regression(evidence, right))
    logger.info("From %d boxes, a region's weights are %s", len(right), namer.of_region.tolist())


def main(args: argparse.Namespace) -> None:
    trainer, cache = start(args)
    fit(trainer.model, cache, training_photos(trainer.cfg))
    trainer.checkpointer.save("with_namer", resume_from=False)


if __name__ == "__main__":
    main(default_argument_parser().parse_args())
