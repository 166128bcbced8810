"""Data set readers, registration and loading."""

from . import builtin  # noqa: F401  (registers it)
