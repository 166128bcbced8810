"""Captions with Guiding Objects."""
