"""The model: detection, regions, heads and search."""

from .backbone import toy  # noqa: F401  (registers it)
