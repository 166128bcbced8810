"""Moved."""

from .precision import Overflow, refuse_nan, watching  # noqa: F401
