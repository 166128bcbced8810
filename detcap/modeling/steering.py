"""What a tagger and a namer change in the regions that the heads search over."""

from torch import Tensor

from ..structures import Bonuses, Regions, Requests
from .namer import Named, Namer
from .search.penalties import FORBIDDEN
from .tagger import WordTagger


def steer(
    regions: Regions,
    requests: Requests,
    tagger: WordTagger | None,
    namer: Namer | None,
    banned: Tensor | None,
) -> tuple[Regions, Named | None]:
    """The regions with their `bonuses`, and the subject that the namer has found.

    Args:
        regions: with the tagger's `tags`, if there is one.
        requests: the namer leaves an image alone that asks for names of its own.
        tagger, namer: the branch's.
        banned: (V,) words that no search may choose.
    """
    mask, tags, bonuses, named = regions.mask, regions.tags, None, None
    if tagger and tags and namer:
        named, covered = namer(regions, requests)
        mask, (tags, bonuses) = mask & ~covered, tagger.insist(tags, named.stand_ins)
    elif tagger and tags:
        bonuses = Bonuses(tagger.bonuses(tags.logits))
    if banned is not None:
        costs = FORBIDDEN * banned.expand(len(mask), -1)
        bonuses = bonuses._replace(added=bonuses.added + costs) if bonuses else Bonuses(costs)
    return regions._replace(mask=mask, tags=tags, bonuses=bonuses), named
