"""Evaluators for boxes and captions."""
