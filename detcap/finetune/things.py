"""Finding the user's own things in their photos, as `detcap caption --objects` will."""

from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from tqdm import tqdm

from ..data.mapper import CaptionMapper
from ..data.photos import UnreadablePhoto, read_photo
from ..modeling.base import CaptionModel
from ..predict.objects.finder import ObjectFinder
from ..structures import Record
from ..text.names import Names


def with_objects(
    cfg: CfgNode, model: CaptionModel, names: Names, *parts: list[Record]
) -> list[list[Record]]:
    """The records with "detections": the model's own, and those of the named things."""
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
