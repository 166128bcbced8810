"""Checking what each input asks for, and turning it into `Requests`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor

from ..data.readers.schema import MAX_BOXES_PER_IMAGE, MAX_CLASSES
from ..structures import Box, Guide, Guides, Requests
from ..text.language import Language
from ..text.substitutes import StandIn, Substitutes
from ..text.tokenizer import characters, detokenize
from .detections import from_instances, make_instances, no_detections
from .images import Input, image_sizes, original_size

MAX_REQUIRED = 3
MAX_GUIDES = 256
# Words in CGO's object sequence S.
MAX_SEQUENCE = 6


def phrase_width(language: Language) -> int:
    """Words in the longest guide."""
    return max([4, *(len(name.split()) for name in language.trained_names)])


@dataclass
class Phrase:
    """A checked `Guide`."""

    word: str | None
    box: Box | None
    read: str = ""  # what the decoder reads for the word
    label: int = -1
    sequence: str = ""  # `Guide.before`, as class names

    def __str__(self) -> str:
        return self.word or f"box {list(self.box or ())}"

    def substitutions(self) -> dict[str, str]:
        read = detokenize(self.read.split())[0]
        same = self.word is None or characters(self.word) == characters(read)
        return {} if same else {str(self): self.read}


@dataclass
class Request:
    """What one input asks for, checked. A label indexes `label_names`."""

    size: tuple[int, int]  # of the original image
    label_names: list[str]  # the model's classes, then the other names of the given boxes
    read_as: list[int]  # the trained class that a decoder reads for each label
    given: Instances | None = None  # in pixels of the resized image
    allowed: Collection[int] | None = None  # labels that may become regions
    present: Collection[int] = ()  # labels that the ground truth has
    threshold: float | None = None
    grounded_only: bool = False  # whether NBT may name a class only by pointing at a region
    guides: list[Phrase] = field(default_factory=list)
    required: list[Phrase] = field(default_factory=list)
    by_words: dict[tuple[str, ...], int] = field(default_factory=dict, repr=False)
    """Labels by their tokenized names, filled when first needed."""
    nouns: dict[int, str] = field(default_factory=dict)
    """For some labels, a word that the decoder reads in place of their class."""


@dataclass(frozen=True)
class RequestEncoder:
    """Checks what each input asks for, and turns a batch of such requests into tensors."""

    substitutes: Substitutes
    accepted: Collection[str]
    """Which of the input keys "guides" and "required" some head acts on."""
    max_length: int = 20
    source: str = "detector"
    classes: Sequence[str] = ()
    needs_truth: bool = False
    present_from_captions: bool = False
    """Whether the objects taken to be present are those that the input's "captions" name."""

    @property
    def language(self) -> Language:
        return self.substitutes.language

    def read(self, item: Input) -> Request:
        """Parse one input. An error names its image."""
        try:
            return self._read(item)
        except ValueError as error:
            name = item.get("file_name", item.get("image_id", "input"))
            raise ValueError(f"{name}: {error}") from None

    def plain(self, size: tuple[int, int]) -> Request:
        """The request of an image that asks for nothing."""
        names = list(self.language.class_names)
        return Request(size, names, list(self.substitutes.read_as))

    def check(self, entries: Input) -> None:
        """Raise if these "guides" and "required" words would fail whatever the image."""
        self._read({"image": torch.empty(3, 1, 1), **entries})

    def encode(self, requests: Sequence[Request]) -> Requests:
        """As tensors. Sizes are rounded up, so that most changes reuse a captured graph."""
        nothing = no_detections((1, 1))
        boxes = [nothing if r.given is None else r.given for r in requests]
        given = from_instances(boxes, rounded=any(map(len, boxes)))
        labels = len(self.substitutes.read_as) + given.mask.shape[1]
        allowed = torch.ones(len(requests), labels, dtype=torch.bool)
        present = torch.zeros_like(allowed)
        read_as = torch.zeros(allowed.shape, dtype=torch.long)
        nouns, vocabulary = torch.full_like(read_as, -1), self.language.vocabulary
        for i, request in enumerate(requests):
            for label, noun in request.nouns.items():
                nouns[i, label] = vocabulary.encode([noun])[0]
            read_as[i, : len(request.read_as)] = torch.tensor(request.read_as)
            present[i, list(request.present)] = True
            if request.allowed is not None:
                allowed[i] = False
                allowed[i, list(request.allowed)] = True
        guides, required = guide_capacity(requests), max(len(r.required) for r in requests)
        thresholds = [math.nan if r.threshold is None else r.threshold for r in requests]
        return Requests(
            use_detector=torch.tensor([r.given is None for r in requests]),
            given=given,
            allowed=allowed,
            read_as=read_as,
            present=present,
            guides=self._encode_phrases([(r.size, r.guides) for r in requests], guides),
            required=self._encode_phrases([(r.size, r.required) for r in requests], required),
            min_scores=None if all(map(math.isnan, thresholds)) else torch.tensor(thresholds),
            nouns=nouns if any(r.nouns for r in requests) else None,
            banned=self._banned(requests),
        )

    def _banned(self, requests: Sequence[Request]) -> Tensor | None:
        """(B, words) the names of classes and new labels, where only slots may give them."""
        if not any(request.grounded_only for request in requests):
            return None
        language = self.language
        forms = {form for name in language.lexicon.names for form in name[1:]}
        banned = torch.tensor([word in forms for word in language.vocabulary.words])
        banned = banned.repeat(len(requests), 1)
        for row, request in zip(banned, requests, strict=True):
            new = request.label_names[len(language.class_names) :]
            row[language.vocabulary.encode(language.words(name)[-1] for name in new)] = True
            row &= request.grounded_only
        return banned

    def _read(self, item: Input) -> Request:
        request = self.plain(original_size(item))
        size, truth = image_sizes([item])[0], item.get("instances")
        if truth is not None:
            request.present = truth.gt_classes.tolist()
        elif self.needs_truth:
            raise ValueError('the config asks for "ground_truth", but the input has no "instances"')

        if self.present_from_captions:
            found = map(self.language.lexicon.find, item.get("captions", ()))
            request.present = [mention.category for mentions in found for mention in mentions]

        request.grounded_only = item.get("grounded_only", False)
        if not isinstance(request.grounded_only, bool):
            raise ValueError(f'"grounded_only" is {request.grounded_only!r}; give True or False')
        request.threshold = checked_threshold(item.get("threshold"))
        if item.get("detections") is not None:
            request.given = self._read_detections(item["detections"], request, size)
        elif self.source == "ground_truth":
            assert truth is not None
            boxes, labels = truth.gt_boxes.tensor.cpu().clone(), truth.gt_classes.cpu()
            request.given = make_instances(size, boxes, torch.ones(len(truth)), labels)
        elif self.source == "none":
            request.given = no_detections(size)

        if (classes := item.get("classes", self.classes or None)) is not None:
            classes = _limited("classes", classes, MAX_CLASSES)
            request.allowed = [self._label(name, request) for name in classes]
            if -1 in request.allowed:
                unknown = classes[request.allowed.index(-1)]
                raise ValueError(f"{unknown!r} is not among the classes {request.label_names}")

        for key, head, limit in ("guides", "CGO", MAX_GUIDES), ("required", "NBT", MAX_REQUIRED):
            entries = _limited(key, item.get(key), limit)
            if entries and key not in self.accepted:
                raise ValueError(f'"{key}" needs the {head} head in MODEL.CAPTION.HEADS')
            setattr(request, key, [self._read_guide(entry, request) for entry in entries])
        if any(phrase.sequence for phrase in request.required):
            raise ValueError('`before` is for "guides"; "required" entries come in any order')
        return request

    def _read_detections(self, entries: Any, request: Request, size: tuple[int, int]) -> Instances:
        if isinstance(entries, Instances):
            entries = entries_of(entries, request.size)
        boxes, scores, labels = [], [], []
        known = {name: label for label, name in enumerate(request.label_names)}
        for entry in _limited("detections", entries, MAX_BOXES_PER_IMAGE):
            keys = set(entry) if isinstance(entry, dict) else set()
            if not {"box", "label"} <= keys <= {"box", "label", "score", "like"}:
                raise ValueError(
                    f'{entry!r} must have "box" and "label", and may have "score" and "like"'
                )
            scores.append(float(entry.get("score", 1)))
            if not 0 <= scores[-1] <= 1:
                raise ValueError(f"the score of {entry!r} must be from 0 to 1")
            boxes.append(checked_box(entry["box"], request.size))
            labels.append(self._add_label(entry["label"], entry.get("like"), request, known))
        check_pixels(boxes, request.size)
        scale = torch.tensor([size[1] / request.size[1], size[0] / request.size[0]] * 2)
        resized = torch.tensor(boxes).view(-1, 4) * scale
        return make_instances(size, resized, torch.tensor(scores), torch.tensor(labels).long())

    def _add_label(
        self, name: str | int, like: str | StandIn | None, request: Request, known: dict[str, int]
    ) -> int:
        like, noun = like if isinstance(like, StandIn) else (like, None)
        if isinstance(name, int) and 0 <= name < len(self.substitutes.read_as):
            name = request.label_names[name]
        if not isinstance(name, str) or not self.language.words(name):
            raise ValueError(f"label {name!r} is neither a name nor the index of a class")
        if name not in known:
            known[name] = len(request.label_names)
            request.label_names.append(name)
            request.read_as.append(self.substitutes.class_for(like or name))
        label = known[name]
        if like is not None:
            request.read_as[label] = self.substitutes.class_for(like)
        if noun is not None:
            request.nouns[label] = noun
        return label

    def _label(self, word: str, request: Request) -> int:
        words = self.language.words(word) if isinstance(word, str) else []
        if not request.by_words:
            names = map(self.language.words, request.label_names)
            request.by_words = {tuple(name): label for label, name in enumerate(names)}
        if tuple(words) in request.by_words:
            return request.by_words[tuple(words)]
        mention = self.language.lexicon.lookup(" ".join(words))
        return -1 if mention is None else mention.category

    def _read_guide(self, guide: Guide | str, request: Request) -> Phrase:
        guide = Guide(guide) if isinstance(guide, str) else guide
        if not isinstance(guide, Guide) or (guide.word is None and guide.box is None):
            raise ValueError(f"{guide!r} must be a word, or a Guide with a word or a box")
        box = None if guide.box is None else checked_box(guide.box, request.size)
        check_pixels([box] if box else [], request.size)
        sequence = " ".join(self._object_name(word, request) for word in _as_list(guide.before))
        if len(sequence.split()) > MAX_SEQUENCE:
            raise ValueError(f"`before` ({sequence}) is longer than {MAX_SEQUENCE} words")
        if guide.word is None:
            if guide.like is not None:
                raise ValueError(f"{guide!r} has `like` but no word for it to stand for")
            return Phrase(None, box, sequence=sequence)

        language = self.language
        limit = min(phrase_width(language), self.max_length)
        for text in guide.word, guide.like or guide.word:
            if not 0 < len(language.words(text)) <= limit:
                raise ValueError(f"guide {text!r} must have 1 to {limit} words")
        label, like = self._label(guide.word, request), guide.like
        if like is None and label >= 0:
            classes = self.substitutes.read_as
            if label >= len(classes) or request.read_as[label] != classes[label]:
                like = request.nouns.get(label) or language.trained_name(request.read_as[label])
        elif (similar := language.lexicon.lookup(like or "")) is not None:
            if label >= 0:
                request.read_as[label] = self.substitutes.read_as[similar.category]
            else:  # the detector too takes a schooner for a boat
                label = similar.category
        read = self.substitutes.words_for(guide.word, like)
        if len(read.split()) > limit:
            raise ValueError(f"guide {guide.word!r} is read as {read!r}, over {limit} words")
        return Phrase(" ".join(guide.word.split()), box, read, label, sequence)

    def _object_name(self, word: str, request: Request) -> str:
        """S holds class names in training, so it must at inference."""
        label = self._label(word, request)
        category = request.read_as[label] if label >= 0 else self.substitutes.class_for(word)
        return self.language.trained_name(category) or self.substitutes.words_for(word)

    def _encode_phrases(
        self, images: Sequence[tuple[tuple[int, int], list[Phrase]]], count: int
    ) -> Guides:
        language, shape = self.language, (len(images), count)
        guides = Guides(
            mask=torch.zeros(shape, dtype=torch.bool),
            words=torch.full((*shape, phrase_width(language)), -1),
            labels=torch.full(shape, -1),
            boxes=torch.zeros(*shape, 4),
            has_box=torch.zeros(shape, dtype=torch.bool),
            sequence=torch.full((*shape, MAX_SEQUENCE), -1),
        )
        for i, (size, phrases) in enumerate(images):
            for g, phrase in enumerate(phrases):
                guides.mask[i, g], guides.labels[i, g] = True, phrase.label
                for target, text in (guides.words, phrase.read), (guides.sequence, phrase.sequence):
                    ids = language.vocabulary.encode(text.split())
                    target[i, g, : len(ids)] = torch.tensor(ids)
                if phrase.box is not None:
                    guides.has_box[i, g] = True
                    guides.boxes[i, g] = torch.tensor(phrase.box) / torch.tensor(size[::-1] * 2)
        return guides


def guide_capacity(requests: Sequence[Request]) -> int:
    """The guides that each image of a batch gets room for: a power of two."""
    return 2 ** (max(1, *(len(request.guides) for request in requests)) - 1).bit_length()


def entries_of(found: Instances, size: tuple[int, int]) -> list[dict[str, Any]]:
    """Given "detections" as dicts. They must be for an original image of this height and width."""
    if tuple(found.image_size) != size:
        raise ValueError(f'"detections" must be for the original size, {size}')
    fields = found.pred_boxes.tensor, found.pred_classes, found.scores
    rows = zip(*(x.tolist() for x in fields), strict=True)
    return [{"box": box, "label": label, "score": score} for box, label, score in rows]


def checked_threshold(value: Any) -> float | None:
    """A score that detections must reach, or None for the model's own."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"threshold is {value!r}; it must be a number from 0 to 1")
    return float(value)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str | dict | Guide) else list(value)


def _limited(key: str, value: Any, limit: int) -> list[Any]:
    if len(entries := _as_list(value)) > limit:
        raise ValueError(f'"{key}" has {len(entries):,} entries; use {limit:,} at most')
    return entries


def check_pixels(boxes: Sequence[Box], size: tuple[int, int]) -> None:
    """Refuse boxes that seem to be shares of the image, and not pixels."""
    if boxes and min(size) > 2 and all(max(box) < 1.1 for box in boxes):
        raise ValueError(
            f"box {list(boxes[0])} looks normalised to 0..1; give (x0, y0, x1, y1) in pixels of "
            f"the {size[1]}x{size[0]} image"
        )


def checked_box(box: Any, size: tuple[int, int]) -> Box:
    """Clip a box to the image. Detectors overshoot a little, so only a box mostly outside fails."""
    height, width = size
    try:
        x0, y0, x1, y1 = map(float, box)
    except (TypeError, ValueError):
        raise ValueError(f"box {box!r} must be four numbers, (x0, y0, x1, y1)") from None
    if not (x0 < x1 and y0 < y1 and math.isfinite(x0 + y0 + x1 + y1)):
        raise ValueError(f"box {box!r} is empty; give (x0, y0, x1, y1) in pixels")
    inside = max(x0, 0.0), max(y0, 0.0), min(x1, width), min(y1, height)
    shown = max(inside[2] - inside[0], 0) * max(inside[3] - inside[1], 0)
    if shown < 0.5 * (x1 - x0) * (y1 - y0):
        raise ValueError(f"box {box!r} lies outside the {width}x{height} image")
    return inside
