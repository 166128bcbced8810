"""The model: detection, regions, heads and search."""

from . import toy_backbone  # noqa: F401  (registers it)
