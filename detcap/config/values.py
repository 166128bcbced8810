"""Checking and changing a config's values, with errors that name the key."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode


def one_of(key: str, value: str, choices: Collection[str]) -> str:
    """Return `value` if it is among `choices`; else raise an error that names `key`."""
    if value not in choices:
        raise ValueError(f"{key} is {value!r}; use one of {', '.join(map(repr, choices))}")
    return value


def within(key: str, value: int, low: int, high: int | None = None) -> int:
    """Return `value` if it lies from `low` to `high`; else raise an error that names `key`."""
    if value < low or (high is not None and value > high):
        wanted = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{key} is {value}; it must be {wanted}")
    return value


def overridden(cfg: CfgNode, options: Sequence[Any]) -> CfgNode:
    """A copy with `KEY VALUE ...` overrides, whether or not the config is frozen."""
    cfg = cfg.clone()
    cfg.defrost()
    try:
        cfg.merge_from_list(list(options))
    except (AssertionError, KeyError) as error:  # how yacs reports a bad key
        raise ValueError(f"bad config or override: {error}") from None
    return cfg


def merge_options(node: CfgNode, options: Mapping[str, Any], name: str) -> None:
    """Set the keys of a node from nested mappings, such as LazyConfig's.

    Args:
        node: changed in place.
        options: may hold only keys that the node has.
        name: what errors call the options.
    """
    for key, value in options.items():
        one_of(f"a key of {name}", key, node)
        if isinstance(node[key], CfgNode):
            merge_options(node[key], value, f"{name}.{key}")
        else:
            node[key] = list(value) if isinstance(node[key], list) else value
