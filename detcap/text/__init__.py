"""Words, names and their vectors. Nothing here knows of images."""
