"""Fitting a head's per-class thresholds on a validation set."""

from collections.abc import Iterable

import numpy as np
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from ..modeling.base import CaptionModel
from ..structures import Record, SearchOptions


def fit_thresholds(model: CaptionModel, head: str, loader: Iterable[list[Record]]) -> None:
    """Hand a head its "object_scores", and the classes that the reference captions mention."""
    # The captions are thrown away, so the shortest search will do.
    searches = model.branch.searches(SearchOptions(beam_size=1, max_length=2), [head])
    lexicon, rows = model.language.lexicon, []
    with inference_context(model):
        for inputs in loader:
            for item, output in zip(inputs, model.caption(inputs, searches), strict=True):
                scores = output["object_scores"].numpy()
                named = [m.category for c in item["captions"] for m in lexicon.find(c)]
                if item["captions"]:
                    rows.append((scores, np.isin(np.arange(len(scores)), named)))
    gathered = zip(*(row for part in comm.all_gather(rows) for row in part), strict=True)
    model.caption_heads[head].fit_thresholds(*map(np.stack, gathered))
