"""Moved."""

from .copies import cast_together  # noqa: F401
