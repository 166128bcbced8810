"""Moved to classifier.py."""

from .classifier import best_thresholds as best_thresholds
