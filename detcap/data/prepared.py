"""Being replaced by `utils.store`."""

from ..utils.store import cached as remembered
from ..utils.store import cached_list as prepared
from ..utils.store import content_of, stamp_of

__all__ = ["content_of", "prepared", "remembered", "stamp_of"]
