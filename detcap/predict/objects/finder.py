"""Adding things beyond a model's classes to its inputs."""

import functools
import logging
import os
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from detectron2.structures import Instances
from PIL import Image

from ...batching.detections import no_detections
from ...batching.images import Input, image_sizes
from ...batching.searches import Searches
from ...modeling.base import CaptionModel
from ...modeling.detectors import owl
from ...modeling.encoders import siglip
from ...runtime.execution import Execution
from ...structures import Box, Guide, Precomputed
from ...text.names import Names
from ...text.substitutes import NounEmbeddings, StandIn
from ...utils import hub
from ...utils.files import StrPath
from ..result import Detection
from . import rules
from .catalog import Catalog

logger = logging.getLogger(__name__)

# The score that heads see for a thing that was found. They learned to pass over unsure boxes.
_AS_SURE = 0.99
# A longer list is a catalogue: it says what may be there, and not what matters.
_WISHES = 200


class ObjectFinder:
    """Finds listed things in photos, and chooses stand-ins for names that a model lacks.

    Its hub models are loaded when they are first needed. One thread may use it at a time.

    Args:
        model: the captioning model.
        detector, classifier: a name on the hub or a folder, in place of the usual model.
            The classifier may be "none".
    """

    def __init__(
        self,
        model: CaptionModel,
        detector: StrPath | None = None,
        classifier: StrPath | None = None,
    ) -> None:
        self._model, self._encoder = model, model.branch.request_encoder
        self._detector = _reference(detector or owl.DEFAULT)
        self._classifier = _reference(classifier or siglip.DEFAULT)
        self._catalog: Catalog | None = None
        self._told: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        loaded = "_owl", "_siglip", "_nouns"
        return {k: x for k, x in vars(self).items() if k not in loaded} | {"_catalog": None}

    def prepare(self, names: Names, searches: Searches) -> None:
        """Download, load and embed whatever the names need."""
        for name, _ in searches:
            if not self._model.caption_heads[name].grounds:
                raise ValueError(f"`objects` needs a head that grounds its words, not {name}")
        self._catalog_of(names)

    def with_stand_ins(self, requests: Input, like: str | None) -> Input:
        """The "guides" and "required" words, with `like` or a stand-in set on each unknown one."""
        substitutes = self._encoder.substitutes

        def completed(guide: Guide) -> Guide:
            word = guide.word
            if guide.like is not None or not isinstance(word, str) or substitutes.knows(word):
                return guide
            if like is None and (stand_in := self._for_unknown(word, has_box=False)):
                return replace(guide, like=stand_in.noun or stand_in.name)
            return replace(guide, like=like)

        if like is not None:
            substitutes.words_for(like, like)  # a mistake, even if no word needs it
        return {key: list(map(completed, guides)) for key, guides in requests.items()}

    def complete(
        self, item: Input, photo: Image.Image, names: Names | None, searches: Searches
    ) -> tuple[Input, list[Detection]]:
        """The input with stand-ins for its labels and with the things that its photo shows.

        Args:
            item: the model's input, with "detections", "threshold", "guides" and "required".
            photo: at its own size.
            names: the things to look for, if any.
            searches: the heads that will run, and their options.

        Returns:
            The new input; and where things were found, all detections with their true scores.
        """
        if isinstance(item["detections"], list | tuple):
            item = item | {"detections": list(map(self._with_stand_in, item["detections"]))}
        if names is None or not (catalog := self._catalog_of(names)).things:
            return item, []
        threshold, detected = item["threshold"], self._detect(item)
        is_shared = self._siglip is not None and self._siglip[0] is self._model.encoder
        with torch.no_grad(), torch.autocast(self._model.device.type, enabled=False):
            small = photo.resize(image_sizes([item])[0][::-1], Image.Resampling.BILINEAR)
            image = torch.from_numpy(np.array(small)).permute(2, 0, 1)
            seen = catalog.look(image, detected.feature if is_shared else None)
        found = rules.find_things(seen, rules.THRESHOLD if threshold is None else threshold)

        # Every photo of a batch must bring "precomputed", or none.
        item = item | {"precomputed": detected}
        if not found:
            return item, []
        frame = torch.tensor(photo.size * 2)
        shown = {
            x: Detection(catalog.things[x.name], x.score, _box(seen.boxes[x.box] * frame))
            for x in found
        }
        minor = self._minor_names(catalog, item, detected, searches)
        things = [x for x in found if shown[x].category.lower() not in minor]
        added = [shown[x] for x in things]
        entries = [
            {"box": x.box, "label": x.category, "score": max(_AS_SURE, x.score)}
            | {"like": self._encoder.substitutes.choose(x.category, self._nouns, has_box=True)}
            for x in added
        ]
        own = self._remaining(item, detected.instances, seen, things)
        if added:
            item["detections"] = entries + own
            item |= self._requests_to_name(added[0].box, item, searches)
        least = min(0.5, self._model.region_pooler.score_thresh) if threshold is None else threshold
        listed = [Detection(x["label"], x["score"], x["box"]) for x in own if x["score"] >= least]
        return item, [*shown.values(), *listed]

    def _minor_names(
        self, catalog: Catalog, item: Input, detected: Precomputed, searches: Searches
    ) -> set[str]:
        """The things of a catalogue that get a box, but would only spoil the caption."""
        namer, encoder = self._model.branch.caption_namer, self._model.encoder
        if namer is None or not isinstance(encoder, siglip.SiglipImages):
            return set()
        asks = item["guides"] or item["required"] or any(x.each_object for _, x in searches)
        if asks or len(catalog.things) <= _WISHES:
            return set()
        assert detected.feature is not None
        with torch.no_grad(), torch.autocast(self._model.device.type, enabled=False):
            return namer.passes_over(encoder.pool(detected.feature[None].float())[0])

    def _detect(self, item: Input) -> Precomputed:
        model, size = self._model, image_sizes([item])[0]
        has_pixels = bool(model.region_pooler.in_feature)
        if item["detections"] is not None and not has_pixels:
            return Precomputed(None, no_detections(size))
        detected = model.inference.detect_alone(item)
        return detected if has_pixels else Precomputed(None, detected.instances)

    def _remaining(
        self, item: Input, found: Instances, seen: rules.Evidence, things: list[rules.Thing]
    ) -> list[dict[str, Any]]:
        """The given or detected boxes that no thing displaces, as entries of "detections"."""
        request = self._encoder.read(item | {"guides": None, "required": None})
        found = (found if request.given is None else request.given).to("cpu")
        found = found[found.pred_boxes.nonempty()]
        boxes = found.pred_boxes.tensor.float() / torch.tensor(found.image_size[::-1] * 2)
        labels, classes = found.pred_classes.tolist(), self._model.language.class_names
        read = torch.tensor([x if x < len(classes) else request.read_as[x] for x in labels]).long()
        gone, entries = rules.displaced(seen, things, boxes, read).tolist(), []
        boxes = boxes * torch.tensor(request.size[::-1] * 2)
        for box, label, score, out in zip(boxes, labels, found.scores.tolist(), gone, strict=True):
            entry = {"box": _box(box), "label": request.label_names[label], "score": score}
            if label != request.read_as[label]:
                entry["like"] = StandIn(classes[request.read_as[label]], request.nouns.get(label))
            entries += [] if out else [entry]
        return entries

    def _requests_to_name(self, box: Box, item: Input, searches: Searches) -> Input:
        """The requests by which captions name the best thing, unless the user made others."""
        requests: Input = {}
        for name, options in searches:
            accepts = self._model.caption_heads[name].accepts
            if "required" in accepts and not item["required"] and not options.samples:
                # Beside a stand-in, a decoder imagines the company that its class usually keeps.
                requests |= {"required": [Guide(box=box)], "grounded_only": True}
            if "guides" in accepts and not item["guides"] and not options.each_object:
                requests["guides"] = [Guide(box=box)]
        return requests

    def _with_stand_in(self, entry: Any) -> Any:
        label = entry.get("label") if isinstance(entry, dict) else None
        if not isinstance(label, str) or entry.get("like") is not None:
            return entry
        is_class = label in self._model.language.class_names
        stand_in = None if is_class else self._for_unknown(label, has_box=True)
        return entry | {"like": stand_in} if stand_in else entry

    def _for_unknown(self, word: str, has_box: bool) -> StandIn | None:
        """A stand-in by text embeddings, if the model has none and that needs no download."""
        substitutes = self._encoder.substitutes
        if substitutes.choose(word) or not self._model.language.tokenize(word):
            return None
        if not hub.is_local(self._detector, owl.Owl.files(self._detector)):
            return None
        stand_in = substitutes.choose(word, self._nouns, has_box)
        if stand_in and word not in self._told and (read := stand_in.noun or stand_in.name) != word:
            self._told.add(word)
            message = "The model does not know %r%s, and reads %r in its place"
            logger.warning(message, word, substitutes.close_words(word), read)
        return stand_in

    def _catalog_of(self, names: Names) -> Catalog:
        if self._catalog is None or self._catalog.names != names:
            self._catalog = Catalog(names, self._model.language, self._owl, self._siglip)
            self._nouns.preload(self._catalog.vectors)
        return self._catalog

    @functools.cached_property
    def _nouns(self) -> NounEmbeddings:
        return NounEmbeddings(self._model.language, self._owl.embed)

    @functools.cached_property
    def _owl(self) -> owl.Owl:
        return owl.Owl(self._detector, self._dtype).to(self._model.device)

    @functools.cached_property
    def _siglip(self) -> tuple[siglip.SiglipImages, siglip.SiglipTexts] | None:
        if self._classifier == "none":
            return None
        texts = siglip.SiglipTexts(self._classifier, self._dtype).to(self._model.device)
        own, level = self._model.encoder, self._model.region_pooler.in_feature
        if own is not None and (own.sha256, own.map_name) == (texts.sha256, level):
            return cast(siglip.SiglipImages, own), texts
        return siglip.SiglipImages(self._classifier, key=siglip.OPTION).to(texts.device), texts

    @property
    def _dtype(self) -> torch.dtype:
        execution, device = self._model.execution, self._model.device
        # These models have no int8, and fp32 would be the slowest choice.
        return (Execution() if execution.uses_int8(device) else execution).dtype(device, False)


def _reference(model: StrPath) -> str:
    """A folder as it is, and "owner/name" as a name on the hub."""
    name = os.fspath(model)
    on_hub = name.count("/") == 1 and name[0] not in "./~" and not os.path.exists(name)
    return hub.PREFIX + name if on_hub else name


def _box(sides: torch.Tensor) -> Box:
    x0, y0, x1, y1 = sides.tolist()
    return x0, y0, x1, y1
