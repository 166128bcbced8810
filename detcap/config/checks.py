"""Checks of single values, whose errors name the key."""

from collections.abc import Collection


def one_of(key: str, value: str, choices: Collection[str]) -> str:
    """Return the value of a config key, which must be among the choices."""
    if value not in choices:
        raise ValueError(f"{key} is {value!r}; use one of {', '.join(map(repr, choices))}")
    return value


def within(key: str, value: int, low: int, high: int | None = None) -> int:
    """Return the value of a config key, which must lie in a closed range."""
    if value < low or (high is not None and value > high):
        wanted = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{key} is {value}; it must be {wanted}")
    return value
