"""The evaluator for caption scores."""

import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import create_small_table

from ..config import one_of
from ..data.coco import Record
from ..structures import Caption
from .scores import METRICS, score_captions

logger = logging.getLogger(__name__)


class CaptionEvaluator(DatasetEvaluator):
    """Scores each head's first caption per image against the input's "captions".

    The first head's scores are under "caption" and its predictions in `caption_results.json`,
    in COCO's results format; a further head's use "caption_<head>" likewise.
    `grounded_captions.json` has every caption with its groundings.
    """

    def __init__(
        self, output_dir: str | None = None, *, metrics: Sequence[str] = tuple(METRICS)
    ) -> None:
        self._output_dir = output_dir
        self._metrics = [one_of("TEST.CAPTION_METRICS", metric, METRICS) for metric in metrics]
        self.reset()

    def reset(self) -> None:
        self._images: list[tuple[Any, list[str], list[Caption]]] = []

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            self._images.append((item["image_id"], item.get("captions", []), output["captions"]))

    def evaluate(self) -> dict[str, dict[str, float]]:
        images = [image for part in comm.gather(self._images) for image in part]
        if not comm.is_main_process():
            return {}
        by_head: dict[str, dict[Any, str]] = {}
        for image_id, _, captions in images:
            for caption in captions:
                by_head.setdefault(caption.head, {}).setdefault(image_id, caption.text)
        tasks = {
            f"caption_{head}" if rank else "caption": texts
            for rank, (head, texts) in enumerate(by_head.items())
        }

        for task, texts in tasks.items():
            self._write(
                f"{task}_results", [{"image_id": i, "caption": t} for i, t in texts.items()]
            )
        self._write(
            "grounded_captions",
            [{"image_id": i, "captions": list(map(dataclasses.asdict, c))} for i, _, c in images],
        )

        references = {image_id: texts for image_id, texts, _ in images if texts}
        if len(references) < len(images):
            logger.warning("%d images have no reference captions", len(images) - len(references))
        results = {}
        for task, texts in tasks.items():
            scored = {image_id: text for image_id, text in texts.items() if image_id in references}
            if scored and (scores := score_captions(references, scored, self._metrics)):
                logger.info("Evaluation results for %s:\n%s", task, create_small_table(scores))
                results[task] = scores
        return results

    def _write(self, name: str, content: Any) -> None:
        if self._output_dir:
            PathManager.mkdirs(self._output_dir)
            with PathManager.open(os.path.join(self._output_dir, f"{name}.json"), "w") as file:
                json.dump(content, file)
