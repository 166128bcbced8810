"""Naming things beyond the classes of a model."""
