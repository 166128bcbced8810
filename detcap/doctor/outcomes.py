"""How a check ends. It returns what it compared, or raises one of these."""


class Failed(Exception):
    """The check ran, and found a wrong result."""


class Skipped(Exception):
    """The check cannot run on this machine."""
