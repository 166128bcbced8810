"""A whole model, search included, as one graph that runs without detcap."""
