"""Config keys and their defaults, and finding and merging config files."""

from .defaults import add_detcap_config
from .files import find_config, merge_file, silence_telemetry
from .values import merge_options, one_of, overridden, within

__all__ = [
    "add_detcap_config",
    "find_config",
    "merge_file",
    "merge_options",
    "one_of",
    "overridden",
    "silence_telemetry",
    "within",
]
