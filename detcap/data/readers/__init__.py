"""One reader for each family of annotation formats."""
