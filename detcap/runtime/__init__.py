"""Graph capture and precision. Nothing here knows a model."""
