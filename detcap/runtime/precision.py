"""The floating-point type in which a model computes."""

import torch


def compute_dtype(device: torch.device) -> torch.dtype:
    """The type of the active autocast, or fp32."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else torch.float32
