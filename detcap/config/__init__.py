"""Config keys and their defaults, and finding and merging config files."""

from .checks import one_of, within
from .defaults import add_detcap_config
from .files import find_config, merge_file, merge_options, overridden, silence_telemetry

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
