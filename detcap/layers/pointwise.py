"""Moved."""

from .steps import add_norm, embed_relu, gated_tanh  # noqa: F401
