"""The host's two ends: from dicts to padded tensors, and from ids to captions."""
