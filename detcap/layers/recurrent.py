"""Moved."""

from .steps import SharedProduct, joined, lstm_cell  # noqa: F401
