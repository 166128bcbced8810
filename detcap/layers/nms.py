"""Moved."""

from .boxes import nms_mask  # noqa: F401
