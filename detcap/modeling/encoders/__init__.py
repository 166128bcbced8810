"""Frozen hub models that give features or embeddings, and their loading."""
