"""The checks of `detcap doctor`, which show that the fast paths are right on one machine."""
