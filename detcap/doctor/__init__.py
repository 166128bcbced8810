"""The checks of `detcap doctor`, which show that the fast paths are right on one machine.

A check takes a device, and returns what it compared or raises one of these.
"""


class Failed(Exception):
    """The check ran, and found a wrong result."""


class Skipped(Exception):
    """The check cannot run on this machine."""
