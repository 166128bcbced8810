"""Comparing two results that should agree up to rounding."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path


def first_difference(
    actual: Any, expected: Any, rtol: float = 1e-2, atol: float = 5e-3
) -> str | None:
    """Where two nested results first differ, in words; None if they agree.

    Args:
        actual, expected: containers of tensors and plain values. Integers must be equal.
        rtol, atol: for floats. The defaults allow for half-precision sums in any order.
    """
    ours, theirs = (dict(_named_leaves(tree)) for tree in (actual, expected))
    if ours.keys() != theirs.keys():
        return f"only one has result{min(ours.keys() ^ theirs.keys())}"
    for name, a in ours.items():
        b = theirs[name]
        if not isinstance(a, Tensor) or not isinstance(b, Tensor):
            if type(a) is not type(b) or a != b:
                return f"result{name} is {a!r}, not {b!r}"
        elif a.shape != b.shape:
            return f"result{name} has shape {tuple(a.shape)}, not {tuple(b.shape)}"
        else:
            b = b.to(a)
            same = torch.isclose(a, b, rtol, atol, True) if a.is_floating_point() else a == b
            if not same.all():
                x, y = a[~same][0].item(), b[~same][0].item()
                count = f"{int((~same).sum())} of {a.numel()} values differ"
                return f"result{name} has {x:.6g} for {y:.6g} ({count})"
    return None


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    return [(keystr(path), leaf) for path, leaf in tree_flatten_with_path(tree)[0]]
