"""Moved to training.py."""

from .training import TargetEncoder as TargetEncoder
