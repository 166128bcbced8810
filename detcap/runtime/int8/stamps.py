"""Noticing cheaply that a tensor has changed since a copy was made of it."""

from torch import Tensor

_SAMPLES = 16


def stamp(tensor: Tensor) -> tuple[int, int, bytes]:
    """It holds some of the values, since fused optimisers and `.data` leave the version alone."""
    values = tensor.detach().numpy()
    version = 0 if tensor.is_inference() else tensor._version
    return id(tensor), version, values.flat[:: values.size // _SAMPLES + 1].tobytes()
