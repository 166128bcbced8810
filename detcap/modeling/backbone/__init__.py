"""Running and loading backbones."""
