"""The model: detectors, regions, decoders, heads and searches. Importing it registers them."""

from . import meta_arch  # noqa: F401
from .backbone import toy  # noqa: F401
