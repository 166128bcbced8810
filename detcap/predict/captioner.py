"""Photos in, grounded captions out."""

import functools
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, cast

import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image

from ..batching.images import Input
from ..batching.requests import Request
from ..config import within
from ..data.mapper import resized_size
from ..data.photos import UnreadablePhoto
from ..modeling.base import CaptionModel
from ..modeling.detectors.function import DetectorFunction, call_detector
from ..structures import Caption
from ..text.editing import neutral_keywords, neutralise
from ..utils.files import StrPath
from ..utils.stored import SHIPPED
from ..visualization.drawings import preview
from .crops import Crop
from .job import Job, read_job
from .objects.finder import ObjectFinder
from .pretrained import load_pretrained
from .result import Detection, Result
from .sources import Photo, as_entries, is_one_photo, name_of, open_photo

# A graph serves one padded shape, so full batches need many photos to choose from.
_BATCHES_AHEAD = 16


class _View(NamedTuple):
    """The model's input for a photo or a crop of it, and the result that is to be filled in."""

    result: Result
    item: Input
    request: Request
    crop: Crop | None


class _Prepared(NamedTuple):
    """A photo's unfinished result, and unless it failed, its views."""

    result: Result
    views: Sequence[_View] = ()


class Captioner:
    """Captions photos with a trained model.

    Call it with a photo, or with many. It is safe to call from several threads.
    """

    def __init__(self, model: CaptionModel, cfg: CfgNode) -> None:
        """`cfg` says how photos are resized. `from_pretrained` is the usual way to get one."""
        self.model = model.eval()
        self.weights: str = cfg.MODEL.WEIGHTS
        self._limits = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self._format = cfg.INPUT.FORMAT
        self._lock = threading.Lock()
        self._finder = ObjectFinder(self.model)
        self._detector: DetectorFunction | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @classmethod
    def from_pretrained(
        cls,
        path: StrPath | None = None,
        device: str | torch.device | None = None,
        *,
        detector: StrPath | DetectorFunction | None = None,
        detector_config: StrPath | None = None,
        detector_weights: StrPath | None = None,
        object_detector: StrPath | None = None,
        object_classifier: StrPath | None = None,
        precision: str = "auto",
        calibration: StrPath | None = None,
    ) -> "Captioner":
        """Load a trained model.

        Args:
            path: a checkpoint, an exported model, or "starter" (the default) or "layout".
            device: default: a GPU if there is one.
            detector: a folder with the files of the model's hub detector, for use offline.
                Or a function from a PIL image to its boxes, labels and scores.
            detector_config: a Detectron2 detector to use, for heads that fit any: its YAML file,
                or its name in the model zoo.
            detector_weights: that detector's. Default: the model zoo's.
            object_detector: for `objects`, another OWL-ViT or OWLv2: its hub name, or a folder.
            object_classifier: likewise another SigLIP, or "none" to do without.
            precision: "fp32", "bf16", "fp16" or "auto"; or "int8", which runs on the CPU.
            calibration: for int8, a folder of photos like those to come. Default: the first 16.
        """
        weights = os.fspath(SHIPPED["starter"] if path is None else path)
        function, folder = (detector, None) if callable(detector) else (None, detector)
        if function is not None and detector_config is not None:
            raise ValueError("`detector` and `detector_config` each name a detector; pass one")
        if calibration is not None and precision != "int8":
            raise ValueError("--calibration needs --precision int8")
        device = "cpu" if device is None and precision == "int8" else device
        named = folder, detector_config, detector_weights
        folder, config, stored = (None if x is None else os.fspath(x) for x in named)
        device, photos = _checked_device(device), os.fspath(calibration or "")
        loaded = load_pretrained(
            weights, device, precision, folder, config, stored, calibration=photos
        )
        captioner = cls(*loaded)
        captioner._finder = ObjectFinder(captioner.model, object_detector, object_classifier)
        captioner._detector = function
        return captioner

    def __call__(self, photos: Photo | Iterable[Photo], **options: Any) -> Any:
        """A `Result`, or for many photos a list. See `stream` for the options.

        One photo that cannot be captioned raises. Among many, its result has an `error`.
        """
        if not is_one_photo(photos):
            return list(self.stream(cast(Iterable[Photo], photos), **options))
        detections = options.pop("detections", None)
        prepared = self._prepare(cast(Photo, photos), detections, job := self._job(**options))
        return self._caption([prepared], job, 1)[0]

    def score(
        self,
        photo: Photo,
        texts: str | Iterable[str],
        *,
        detections: Any = None,
        head: str | None = None,
        threshold: float | None = None,
    ) -> list[Caption]:
        """Score given sentences, and ground their object words.

        Longer texts have lower scores, and a word that the model lacks counts as "unknown".

        Args:
            photo: any kind that `stream` takes.
            texts: the sentences.
            detections, head, threshold: as for `stream`, for this one photo.

        Returns:
            For each text a `Caption`, with its log-probability, its words and their boxes.
        """
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("`texts` must be strings")
        job = self._job(head=head, threshold=threshold)
        ((_, item, request, _),) = self._prepare(photo, detections, job).views
        with self._lock:
            return self.model.examine(item, request, job.searches, texts)["captions"]

    def stream(
        self,
        photos: Photo | Iterable[Photo],
        *,
        detections: Iterable[Any] | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Results one by one, in order, so that memory does not grow with their number.

        Args:
            photos: paths, bytes, open files, PIL images, (height, width, 3) RGB arrays of uint8,
                or (3, height, width) tensors of uint8 or from 0 to 1.
            batch_size: photos at a time. Default: 8 on a GPU, and 1 on a CPU.
            detections: for each photo, the boxes to use in place of the detector's, or an
                earlier `Result`.
            box: (x0, y0, x1, y1) in pixels of the upright photo, or a list of such. Each of these
                regions is captioned as if it were the whole photo.
            head: its name, such as "nbt" or "cgo". Default: the first that the other options suit.
            objects: more things to name: a list, "lvis", "forklift, pallet", or a text file.
            threshold: the score, from 0 to 1, that a detection needs to be named.
            guide: words or `Guide` objects; CGO writes a caption around each.
            like: a known word for the decoder to read for unknown ones of `guide` or `require`.
            require: up to three words or `Guide` objects that NBT's caption must have.
            each_object: a CGO caption for each of this many of the likeliest detected classes.
            search: `SearchOptions`, in place of the model's own.
            beam: the width of the search.
            n_best, samples, seed, temperature, top_p: change these of the `SearchOptions`.
            details: fill in each caption's `words`, with their probabilities and attention.
            neutral: say "person" in place of words for a gender or an age.
        """
        job = self._job(**options)
        if is_one_photo(photos):
            photos, detections = [cast(Photo, photos)], None if detections is None else [detections]
        size = batch_size if batch_size is not None else 1 if self.model.device.type == "cpu" else 8
        pairs = zip(
            cast(Iterable[Photo], photos),
            itertools.repeat(None) if detections is None else detections,
            strict=detections is not None,
        )
        within("batch_size", size, 1)
        window = size
        if isinstance(photos, Sized):  # of a live source, such as a camera, nothing is read ahead
            self.model.graphs.expect(len(photos) // size)
            if size > 1 and self.model.execution.uses_graphs(self.model.device):
                window *= max(1, _BATCHES_AHEAD // max(1, len(job.boxes)))
        return self._stream(pairs, job, size, window)

    def _stream(
        self, pairs: Iterator[tuple[Photo, Any]], job: Job, size: int, window: int
    ) -> Iterator[Result]:
        """Read and caption `window` photos at a time."""

        def attempt(photo: Photo, detections: Any) -> _Prepared:
            try:
                return self._prepare(photo, detections, job)
            except (UnreadablePhoto, ValueError) as error:
                return _Prepared(Result(name_of(photo), error=str(error)))

        while read := [attempt(*pair) for pair in itertools.islice(pairs, window)]:
            yield from self._caption(read, job, size)

    def _caption(self, photos: Sequence[_Prepared], job: Job, size: int) -> list[Result]:
        """Finish the photos' results, in batches of up to `size` views of one padded shape."""
        views = [view for photo in photos for view in photo.views]
        for indices in self.model.padding.group([view.item for view in views]).values():
            for start in range(0, len(indices), size):
                self._finish([views[i] for i in indices[start : start + size]], job)
        for photo in photos:
            for view in photo.views:
                if view.crop:
                    view.crop.add_to(photo.result, view.result)
        return [photo.result for photo in photos]

    def _job(self, **options: Any) -> Job:
        """Check a call's options, and load whatever they need."""
        job = read_job(self.model.branch, **options)
        with self._lock:
            if job.names is not None:
                self._finder.prepare(job.names, job.searches)
            job.requests = self._finder.with_stand_ins(job.requests, job.like)
        # A word that the model cannot use would fail on every photo, so it fails once, here.
        words = {k: [x for x in wishes if x.box is None] for k, wishes in job.requests.items()}
        if any(words.values()):
            self.model.branch.request_encoder.check(words)
        return job

    def _prepare(self, source: Photo, detections: Any, job: Job) -> _Prepared:
        photo, digest = open_photo(source)
        result = Result(name_of(source), photo.width, photo.height, sha256=digest)
        result.preview = preview(photo)
        name = result.file or "the photo"
        asked = {"file_name": name, "detections": as_entries(detections), **job.requests}
        if not job.boxes:
            return _Prepared(result, [self._view(result, photo, asked, job)])
        try:
            crops = [Crop.of(box, (photo.height, photo.width)) for box in job.boxes]
            each = [asked | crop.in_its_pixels(asked["detections"], job.requests) for crop in crops]
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        views = [
            self._view(Result(None), photo.crop(crop.sides), own, job, crop)
            for crop, own in zip(crops, each, strict=True)
        ]
        return _Prepared(result, views)

    def _view(
        self, result: Result, photo: Image.Image, asked: Input, job: Job, crop: Crop | None = None
    ) -> _View:
        if asked["detections"] is None and self._detector is not None:
            with self._lock:
                asked = asked | {"detections": as_entries(call_detector(self._detector, photo))}
        height, width = resized_size((photo.height, photo.width), *self._limits)
        resized = photo.resize((width, height), Image.Resampling.BILINEAR)  # as Detectron2 does
        pixels = convert_PIL_to_numpy(resized, self._format).transpose(2, 0, 1).copy()
        item = {"image": torch.from_numpy(pixels), "height": photo.height, "width": photo.width}
        item |= {"threshold": job.threshold, **asked}
        with self._lock:
            item, result.detections = self._finder.complete(item, photo, job.names, job.searches)
        # Parsed here, so that a bad request fails for this photo alone, not for its batch.
        request = self.model.branch.request_encoder.read(item)
        self.model.branch.images_per_search([request], job.searches)  # raises past the limit
        return _View(result, item, request, crop)

    def _finish(self, views: Sequence[_View], job: Job) -> None:
        """Run the model on a batch, and fill in each view's result."""
        with self._lock:
            if job.details:
                outputs = [self.model.examine(x.item, x.request, job.searches) for x in views]
            else:
                items, requests = [x.item for x in views], [x.request for x in views]
                outputs = self.model.caption(items, job.searches, requests)
        for (result, _, request, _), output in zip(views, outputs, strict=True):
            result.captions, result.keywords = output["captions"], list(output.get("keywords", []))
            if job.neutral:
                asked = [x.word or "" for wishes in job.requests.values() for x in wishes]
                keep = {word for text in asked for word in text.split()}
                result.captions = [neutralise(x, self._roles, keep) for x in result.captions]
                result.keywords = neutral_keywords(result.keywords)
            found = output["instances"].to("cpu")
            result.detections = result.detections or self._detections(request, found)

    def _detections(self, request: Request, found: Any) -> list[Detection]:
        """The detections that reach the threshold."""
        names, threshold = request.label_names, min(0.5, self.model.region_pooler.score_thresh)
        threshold = threshold if request.threshold is None else request.threshold
        columns = found.pred_classes, found.scores, found.pred_boxes.tensor
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return [
            Detection(names[c], score, tuple(box)) for c, score, box in rows if score >= threshold
        ]

    @functools.cached_property
    def _roles(self) -> set[str]:
        """Words for a person, such as "skier", by which `neutralise` finds one."""
        lexicon = self.model.language.lexicon
        person = lexicon.lookup("person")
        names = [lexicon.names[i] for i in lexicon.by_category[person.category]] if person else []
        return {"person", "people", *(form.split()[-1] for name in names for form in name[1:])}


def _checked_device(device: str | torch.device | None) -> str:
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from None
    return str(device)
