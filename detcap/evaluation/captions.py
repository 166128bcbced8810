"""The evaluator for captions."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Collection, Sequence
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager

from ..structures import Caption, Record
from ..text.language import Language
from ..text.lexicon import Lexicon, build_lexicon
from ..text.tokenizer import WORDS, WRITTEN
from ..utils.reading import read_text
from ..visualization.gallery import write_worst_first
from .families import ObjectSettings, Results, score_system
from .mentions import TrainingPairs
from .scores import DEFAULT_METRICS, Scorer, check_metrics, read_documents
from .table import UNSEEN

logger = logging.getLogger(__name__)

_KEPT = "image_id", "file_name", "captions", "domain"


class CaptionEvaluator(DatasetEvaluator):
    """Scores each head's captions against the inputs' "captions".

    The first head's scores are under "caption" and its predictions in `caption_results.json`,
    in COCO's results format; a further head's use "caption_<head>" likewise.
    `grounded_captions.json` has every caption with its groundings.

    Args:
        dataset_name: a registered data set. It adds the families of metrics that need its boxes.
        output_dir: the folder for the predictions. Default: they are not written.
        metrics: some of BLEU, METEOR, ROUGE-L, CIDEr and SPICE.
        lexicon: a file of the words for each class. Default: those of `language`, or COCO's.
        held_out: the classes to give novel-object scores for.
        gallery: the number of images in `gallery.html`.
        document_frequencies: a captions file whose n-grams give CIDEr its weights.
            Default: the references of the scored images.
    """

    unseen: Collection[Any] | None = None
    """Image ids. If set, the results have the scores of these images too, under "unseen"."""

    def __init__(
        self,
        dataset_name: str | None = None,
        *,
        output_dir: str | None = None,
        metrics: Sequence[str] = DEFAULT_METRICS,
        lexicon: str = "",
        held_out: Sequence[str] = (),
        gallery: int = 0,
        document_frequencies: str = "",
    ) -> None:
        if dataset_name is not None and dataset_name not in DatasetCatalog:
            raise ValueError(
                f"CaptionEvaluator: no data set {dataset_name!r} is registered. If that is the "
                "folder for the predictions, pass it as output_dir=..."
            )
        check_metrics("TEST.CAPTION_METRICS", metrics)
        self._output_dir = output_dir
        self._metrics = metrics
        self._dataset_name = dataset_name
        self._lexicon = lexicon
        self._held_out = held_out
        self._gallery = gallery
        self.language: Language | None = None
        """The model's, for its lexicon and tokenizer."""
        self.tokenizer: str | None = None
        """What the last evaluation split captions with."""
        # Now, so that a bad file does not fail after a long training.
        try:
            self._documents = read_documents(document_frequencies)
        except (OSError, ValueError) as error:
            raise ValueError(f"TEST.DOCUMENT_FREQUENCIES: {error}") from error
        try:
            if lexicon and (classes := self._classes()):
                self._build_lexicon(classes)
            elif lexicon:
                read_text(lexicon)
        except (OSError, ValueError) as error:
            raise ValueError(f"TEST.LEXICON: {error}") from error
        self.reset()

    def reset(self) -> None:
        self._images: list[tuple[Record, list[Caption]]] = []

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            record = {key: item[key] for key in _KEPT if key in item}
            self._images.append((record, output["captions"]))

    def evaluate(self) -> dict[str, Any]:
        images = [image for part in comm.gather(self._images) for image in part]
        if not comm.is_main_process():
            return {}
        by_head: dict[str, dict[Any, list[Caption]]] = {}
        for record, captions in images:
            for caption in captions:
                written = by_head.setdefault(caption.head, {})
                written.setdefault(record["image_id"], []).append(caption)
        systems = {f"_{head}" if rank else "": x for rank, (head, x) in enumerate(by_head.items())}
        for suffix, written in systems.items():
            firsts = [{"image_id": i, "caption": x[0].text} for i, x in written.items()]
            self._write(f"caption{suffix}_results", firsts)
        grounded = [
            {"image_id": record["image_id"], "captions": list(map(dataclasses.asdict, captions))}
            for record, captions in images
        ]
        self._write("grounded_captions", grounded)

        records = {record["image_id"]: record for record, _ in images if record.get("captions")}
        if len(records) < len(images):
            logger.warning("%d images have no reference captions", len(images) - len(records))
        return self._score(records, systems) if records else {}

    def _score(self, records: dict[Any, Record], systems: dict[str, Any]) -> dict[str, Any]:
        if self._dataset_name is not None:
            for record in DatasetCatalog.get(self._dataset_name):
                if record["image_id"] in records:
                    records[record["image_id"]] = record | records[record["image_id"]]
        own = self.language and self.language.lexicon
        tokenize = own.tokenize if own and own.tokenizer not in (WORDS, WRITTEN) else None
        references = {image: record["captions"] for image, record in records.items()}
        results: Results = {}
        of_unseen: Results = {}
        unseen = set(self.unseen or ())
        objects = self._object_settings()
        with contextlib.closing(
            Scorer(references, self._metrics, tokenize, self._documents)
        ) as scorer:
            for suffix, written in systems.items():
                written = {image: x for image, x in written.items() if image in records}
                families, scores = score_system(scorer, records, written, objects)
                results |= {family + suffix: values for family, values in families.items()}
                if part := {i: x for i, x in written.items() if i in unseen}:
                    families = score_system(scorer, records, part, objects)[0]
                    of_unseen |= {family + suffix: values for family, values in families.items()}
                if self._gallery and self._output_dir:
                    path = os.path.join(self._output_dir, f"gallery{suffix}.html")
                    write_worst_first(path, records, written, scores.by_image, self._gallery)
        self.tokenizer = scorer.tokenizer
        return results if self.unseen is None else {**results, UNSEEN: of_unseen}

    def _classes(self) -> Sequence[str]:
        name = self._dataset_name
        return () if name is None else MetadataCatalog.get(name).get("thing_classes") or ()

    def _build_lexicon(self, classes: Sequence[str]) -> Lexicon:
        if self.language is None:
            return build_lexicon(classes, self._lexicon)
        own = self.language.lexicon
        return build_lexicon(classes, self._lexicon, own.tokenizer) if self._lexicon else own

    def _object_settings(self) -> ObjectSettings | None:
        if self._dataset_name is None or not (classes := self._classes()):
            return None
        lexicon = self._build_lexicon(classes)
        chosen = bool(self._lexicon)
        pairs = TrainingPairs.of_dataset(self._dataset_name, lexicon, chosen)
        return ObjectSettings(classes, lexicon, chosen, self._held_out, pairs)

    def _write(self, name: str, content: Any) -> None:
        if self._output_dir:
            PathManager.mkdirs(self._output_dir)
            with PathManager.open(os.path.join(self._output_dir, f"{name}.json"), "w") as file:
                json.dump(content, file)


class JointEvaluators(DatasetEvaluators):
    """`DatasetEvaluators` that also merges the evaluators' results under "unseen"."""

    def evaluate(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for evaluator in self._evaluators:
            for task, values in (evaluator.evaluate() or {}).items():
                if task in results and task != UNSEEN:
                    raise ValueError(f"two evaluators give results under {task!r}")
                results[task] = results[task] | values if task in results else values
        return results
