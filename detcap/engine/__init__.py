"""Training, optimisation and checkpoints."""
