"""Captioning photos with a trained model."""
