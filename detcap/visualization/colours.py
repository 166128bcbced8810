"""The colours that drawings and galleries share."""

import itertools
from collections.abc import Sequence

from ..structures import Box, Caption

_PALETTE = ("#d81b60", "#1e88e5", "#2e7d32", "#ef6c00", "#8e24aa", "#00838f", "#6d4c41")


def colours_of(captions: Sequence[Caption]) -> dict[Box, str]:
    """A colour for each box that a word is grounded on."""
    boxes = dict.fromkeys(g.box for caption in captions for g in caption.groundings)
    return dict(zip(boxes, itertools.cycle(_PALETTE)))
