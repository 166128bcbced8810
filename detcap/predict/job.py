"""Checking the options of one call of a `Captioner`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from ..batching.images import Input
from ..batching.requests import checked_threshold
from ..batching.searches import Searches
from ..config import one_of, within
from ..modeling.branch import CaptionBranch
from ..structures import Box, Guide, SearchOptions
from ..text.names import Names, read_names
from ..utils.files import StrPath
from .crops import read_boxes

_MOST_COUNTS = {"beam": 64, "n_best": 64, "each_object": 100, "samples": 1024}
_NEEDS = {
    "required": "`require` needs the NBT head",
    "guides": "`guide` and `each_object` need the CGO head",
}
Words = str | Guide | Sequence[str | Guide] | None


@dataclass
class Job:
    """What is to be done with each photo."""

    searches: Searches
    requests: Input
    like: str | None
    neutral: bool
    threshold: float | None
    names: Names | None
    details: bool
    boxes: list[Box]


def read_job(
    branch: CaptionBranch,
    *,
    box: Sequence[float] | Sequence[Sequence[float]] | None = None,
    head: str | None = None,
    objects: StrPath | Iterable[str] | None = None,
    threshold: float | None = None,
    guide: Words = None,
    like: str | None = None,
    require: Words = None,
    each_object: int | None = None,
    search: SearchOptions | None = None,
    beam: int | None = None,
    n_best: int | None = None,
    samples: int | None = None,
    seed: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    details: bool = False,
    neutral: bool = False,
) -> Job:
    """Check the options of `Captioner.stream`, which describes them, against a model's heads."""
    requests = {"guides": _guides(guide), "required": _guides(require)}
    threshold = checked_threshold(threshold)
    if like is not None and not any(requests.values()):
        raise ValueError("`like` needs a word to stand for, from `guide` or `require`")
    if search is not None and not isinstance(search, SearchOptions):
        raise ValueError(f"`search` must be a SearchOptions, not {search!r}")
    if details and neutral:
        raise ValueError("`details` describes the model's own words, which `neutral` rewrites")
    changes = _search_changes(beam=beam, each_object=each_object, n_best=n_best, samples=samples)
    changes |= _search_changes(seed=seed, temperature=temperature, top_p=top_p)
    picks_guides = each_object is not None or bool(search and search.each_object)
    if picks_guides and requests["guides"]:
        raise ValueError("`each_object` chooses the guides, so leave `guide` out")
    needs = {"required": requests["required"], "guides": requests["guides"] or picks_guides}
    heads = _heads(branch, head, [key for key in needs if needs[key]])
    searches = tuple(
        (name, _merge_search(usual, changes)) for name, usual in branch.searches(search, heads)
    )
    if requests["required"] and any(options.samples for _, options in searches):
        raise ValueError("`require` needs the beam search; leave out the samples")
    names = None if objects is None else read_names(objects)
    return Job(searches, requests, like, neutral, threshold, names, details, read_boxes(box))


def _heads(branch: CaptionBranch, asked: str | None, needs: list[str]) -> list[str]:
    """The head that was asked for, or else the first that accepts each kind of request."""
    heads = dict(branch.caption_heads.items())
    if asked is not None:
        by_case = {name.lower(): name for name in heads}
        name = by_case[one_of("head", asked.lower(), by_case)]
        heads = {name: heads[name]}
    chosen = []
    for key in needs:
        able = [name for name, head in heads.items() if key in head.accepts]
        if not able:
            raise ValueError(f"{_NEEDS[key]} or one like it, not {asked or ' or '.join(heads)}")
        chosen.append(able[0])
    return list(dict.fromkeys(chosen or list(heads)[:1]))


def _guides(words: Words) -> list[Guide]:
    wishes = [words] if isinstance(words, str | Guide) else words or []
    return [wish if isinstance(wish, Guide) else Guide(wish) for wish in wishes]


def _search_changes(**options: Any) -> dict[str, Any]:
    """The fields of `SearchOptions` for a call's options, without those that it left out."""
    changes = {name: value for name, value in options.items() if value is not None}
    for name, most in _MOST_COUNTS.items():
        if isinstance(value := changes.get(name, 1), bool) or not isinstance(value, Integral):
            raise ValueError(f"{name} is {value!r}; it must be a whole number")
        within(name, int(value), 1, most)
    return {"beam_size" if name == "beam" else name: value for name, value in changes.items()}


def _merge_search(usual: SearchOptions, changes: dict[str, Any]) -> SearchOptions:
    """Merge the call's options over the model's defaults, adjusting defaults that conflict."""
    implied = {}
    if "n_best" in changes:
        implied["beam_size"] = max(usual.beam_size, changes["n_best"])
    elif "samples" in changes:
        implied["n_best"] = 1
    elif "beam_size" in changes:
        implied["n_best"] = min(usual.n_best, changes["beam_size"])
    options = replace(usual, **implied | changes)
    if not options.samples and (unused := sorted({"seed", "temperature", "top_p"} & set(changes))):
        raise ValueError(f"{unused[0]} is for samples; ask for some with --sample or `samples`")
    return options
