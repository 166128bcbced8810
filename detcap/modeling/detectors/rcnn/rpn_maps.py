"""The RPN's head as a part of the backbone's pass, so that in int8 the two are one network."""

import copy
from typing import Any

from detectron2.modeling.proposal_generator.rpn import RPN, StandardRPNHead

from ....structures import Maps
from ...backbone.folding import Head

_KINDS = "rpn logits", "rpn deltas"


def rpn_head(rpn: Any) -> Head | None:
    """The head, if it is known to read nothing but the maps."""
    if type(rpn) is not RPN or type(rpn.rpn_head) is not StandardRPNHead:
        return None

    def run(maps: Maps) -> Maps:
        outputs = rpn.rpn_head([maps[name] for name in rpn.in_features])
        return {
            f"{kind} {name}": x
            for kind, levels in zip(_KINDS, outputs, strict=True)
            for name, x in zip(rpn.in_features, levels, strict=True)
        }

    return Head(rpn.rpn_head, run)


def reading(rpn: Any, maps: Maps) -> Any:
    """The RPN, or where its head's outputs are among the maps, a shallow copy that takes those."""
    if not any(name.startswith(_KINDS) for name in maps):
        return rpn
    outputs = [[maps[f"{kind} {name}"] for name in rpn.in_features] for kind in _KINDS]
    rpn = copy.copy(rpn)
    vars(rpn)["rpn_head"] = lambda _: outputs
    return rpn
