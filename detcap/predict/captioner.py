"""Photos in, grounded captions out."""

import copy
import functools
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image
from torch import nn

from ..batching.images import Input
from ..checkpoint.export import stored_config
from ..checkpoint.loading import load_trained
from ..config import one_of, within
from ..data.mapper import resized_size
from ..data.photos import UnreadablePhoto, read_photo, upright_rgb
from ..modeling.base import CaptionModel
from ..runtime.graphs import GraphCache
from ..structures import Guide
from ..text.editing import neutralise
from ..utils.files import StrPath
from .draw import preview
from .result import Detection, Result

STARTER = Path(__file__).parents[1] / "starter" / "model.safetensors"
Photo = StrPath | Image.Image | np.ndarray
Words = str | Guide | Sequence[str | Guide] | None


class _Search(NamedTuple):
    heads: tuple[str, ...]
    beam: int | None
    each_object: int | None


@dataclass
class _Job:
    search: _Search
    requests: Input
    neutral: bool


class Captioner:
    """Call it with a photo, or with many. It is safe to call from several threads."""

    def __init__(self, model: CaptionModel, cfg: CfgNode) -> None:
        """`cfg` says how photos are resized. `from_pretrained` is the usual way to get one."""
        self.model = model.eval()
        self._limits = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self._format = cfg.INPUT.FORMAT
        self._lock = threading.Lock()
        self._variant = functools.lru_cache(maxsize=8)(functools.partial(_variant, model))

    @classmethod
    def from_pretrained(
        cls,
        path: StrPath | None = None,
        device: str | torch.device | None = None,
        *,
        detector: StrPath | None = None,
        precision: str = "auto",
    ) -> "Captioner":
        """
        Args:
            path: a checkpoint or an exported model. Default: the starter model.
            device: default: a GPU if there is one.
            detector: a folder with the files of the model's hub detector, for use offline.
            precision: "fp32", "bf16", "fp16" or "auto".
        """
        cfg = stored_config(os.fspath(STARTER if path is None else path))
        cfg.MODEL.DEVICE = _checked_device(device)
        options = cfg.MODEL.CAPTION
        options.PRECISION = precision
        if detector is not None:
            if not options.DETECTOR:
                raise ValueError(f"{cfg.MODEL.WEIGHTS} holds its own detector; name no other")
            options.DETECTOR = os.path.abspath(detector)
        # Photos come without the labels that some experiments read.
        if options.SOURCE == "ground_truth":
            options.SOURCE = "detector"
        if options.CGO.GUIDE_SOURCE in ("ground_truth", "captions"):
            options.CGO.GUIDE_SOURCE = "detector"
        with torch.random.fork_rng([]):
            return cls(load_trained(cfg), cfg)

    def __call__(self, photos: Photo | Iterable[Photo], **options: Any) -> Any:
        """A `Result`, or for many photos a list. See `stream` for the options.

        One photo that cannot be captioned raises. Among many, its result has an `error`.
        """
        is_batch = isinstance(photos, np.ndarray) and photos.ndim == 4
        if is_batch or not isinstance(photos, str | os.PathLike | Image.Image | np.ndarray):
            return list(self.stream(cast(Iterable[Photo], photos), **options))
        detections = options.pop("detections", None)
        prepared = self._prepare(photos, detections, job := self._job(**options))
        return self._finish([prepared], job)[0]

    def stream(
        self,
        photos: Iterable[Photo],
        *,
        detections: Iterable[Any] | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Results one by one, in order, so that memory does not grow with their number.

        Args:
            photos: paths, PIL images, or (height, width, 3) RGB arrays of uint8.
            detections: for each photo, the boxes to use in place of the detector's.
            head: "nbt" or "cgo". Default: what the other options need, or else the model's first.
            guide: words or `Guide` objects; CGO writes a caption around each.
            like: a known word for the decoder to read in place of those of `guide` or `require`.
            require: up to three words or `Guide` objects that NBT's caption must have.
            each_object: a CGO caption for each of this many of the likeliest detected classes.
            beam: the width of the search.
            neutral: say "person" in place of words for a gender or an age.
        """
        job = self._job(**options)
        size = batch_size if batch_size is not None else 1 if self.model.device.type == "cpu" else 8
        pairs = zip(
            photos,
            itertools.repeat(None) if detections is None else detections,
            strict=detections is not None,
        )
        return self._stream(pairs, job, within("batch_size", size, 1))

    def _stream(self, pairs: Iterator[tuple[Photo, Any]], job: _Job, size: int) -> Iterator[Result]:
        def attempt(photo: Photo, detections: Any) -> tuple[Result, Input | None]:
            try:
                return self._prepare(photo, detections, job)
            except (UnreadablePhoto, ValueError) as error:
                return Result(_name(photo), error=str(error)), None

        while batch := [attempt(*pair) for pair in itertools.islice(pairs, size)]:
            yield from self._finish(batch, job)

    def _job(
        self,
        *,
        head: str | None = None,
        guide: Words = None,
        like: str | None = None,
        require: Words = None,
        each_object: int | None = None,
        beam: int | None = None,
        neutral: bool = False,
    ) -> _Job:
        requests = {"guides": _guides(guide, like), "required": _guides(require, like)}
        if like is not None and not any(requests.values()):
            raise ValueError("`like` needs a word to stand for, from `guide` or `require`")
        if each_object is not None and requests["guides"]:
            raise ValueError("`each_object` chooses the guides, so leave `guide` out")
        needs = {"NBT": requests["required"], "CGO": requests["guides"] or each_object is not None}
        needed, known = [name for name in needs if needs[name]], list(self.model.caption_heads)
        heads = needed or known[:1]
        if head is not None:
            by_case = {name.lower(): name for name in known}
            heads = [by_case[one_of("head", head.lower(), by_case)]]
        for name in needed:
            if name not in heads or name not in known:
                options = "`require` needs" if name == "NBT" else "`guide` and `each_object` need"
                raise ValueError(f"{options} the {name} head, not {head or ' or '.join(known)}")
        for name, value, most in ("beam", beam, 64), ("each_object", each_object, 100):
            if value is not None:
                within(name, value, 1, most)
        # A word that the model cannot use would fail on every photo, so it fails once, here.
        words = {k: [x for x in wishes if x.box is None] for k, wishes in requests.items()}
        self.model.request_encoder.check(words)
        return _Job(_Search(tuple(heads), beam, each_object), requests, neutral)

    def _prepare(self, source: Photo, detections: Any, job: _Job) -> tuple[Result, Input]:
        photo = _open(source)
        height, width = resized_size((photo.height, photo.width), *self._limits)
        resized = photo.resize((width, height), Image.Resampling.BILINEAR)  # as Detectron2 does
        pixels = convert_PIL_to_numpy(resized, self._format).transpose(2, 0, 1).copy()
        item = {"image": torch.from_numpy(pixels), "height": photo.height, "width": photo.width}
        item |= {
            "file_name": _name(source) or "the photo",
            "detections": detections,
            **job.requests,
        }
        self.model.request_encoder.read(item)  # fails for this photo alone, not for its batch
        return Result(_name(source), photo.width, photo.height, preview=preview(photo)), item

    def _finish(self, batch: Sequence[tuple[Result, Input | None]], job: _Job) -> list[Result]:
        ready = [(result, item) for result, item in batch if item is not None]
        with self._lock:
            outputs = self._variant(job.search)([item for _, item in ready])
        for (result, item), output in zip(ready, outputs, strict=True):
            result.captions = output["captions"]
            if job.neutral:
                asked = [x.word or "" for wishes in job.requests.values() for x in wishes]
                keep = {word for text in asked for word in text.split()}
                result.captions = [neutralise(x, self._roles, keep) for x in result.captions]
            result.detections = self._detections(item, output["instances"].to("cpu"))
        return [result for result, _ in batch]

    def _detections(self, item: Input, found: Any) -> list[Detection]:
        """Those that are sure enough to be of use."""
        names = self.model.request_encoder.read(item).label_names
        threshold = min(0.5, self.model.region_pooler.score_thresh)
        columns = found.pred_classes, found.scores, found.pred_boxes.tensor
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return [
            Detection(names[c], score, tuple(box)) for c, score, box in rows if score >= threshold
        ]

    @functools.cached_property
    def _roles(self) -> set[str]:
        lexicon = self.model.language.lexicon
        person = lexicon.lookup("person")
        names = [lexicon.names[i] for i in lexicon.by_category[person.category]] if person else []
        return {"person", "people", *(form.split()[-1] for name in names for form in name[1:])}


def _variant(model: CaptionModel, search: _Search) -> CaptionModel:
    """The same weights with other search settings, and with CUDA graphs of its own."""

    def view(module: Any) -> Any:
        module = copy.copy(module)
        module._modules = dict(module._modules)
        return module

    model = view(model)
    model.graphs = GraphCache()
    model.caption_heads = nn.ModuleDict({x: view(model.caption_heads[x]) for x in search.heads})
    for name, head in model.caption_heads.items():
        if search.beam is not None:
            head.beam_size = search.beam
        if name == "CGO" and search.each_object is not None:
            head.classifier = view(head.classifier)
            head.classifier.source, head.classifier.top_k = "detector", search.each_object
    return model


def _guides(words: Words, like: str | None) -> list[Guide]:
    wishes = [words] if isinstance(words, str | Guide) else words or []
    return [wish if isinstance(wish, Guide) else Guide(wish, like=like) for wish in wishes]


def _name(photo: Photo) -> str | None:
    return os.fspath(photo) if isinstance(photo, str | os.PathLike) else None


def _open(photo: Photo) -> Image.Image:
    if isinstance(photo, str | os.PathLike):
        return read_photo(photo)
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.ndim < 2 or photo.shape[2:] not in ((), (3,), (4,)):
            raise ValueError(
                f"an array must be (height, width, 3) RGB of uint8, not {photo.shape} "
                f"of {photo.dtype}"
            )
        photo = Image.fromarray(photo)
    if not isinstance(photo, Image.Image):
        raise ValueError(f"a photo must be a path, a PIL image or an array, not {type(photo)}")
    try:
        return upright_rgb(photo)
    except OSError as error:
        raise UnreadablePhoto(f"cannot read the image: {error}") from error


def _checked_device(device: str | torch.device | None) -> str:
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from None
    return str(device)
