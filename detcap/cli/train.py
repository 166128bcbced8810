"""`detcap train`"""

import argparse

from ..engine.experiment import main
from ..engine.launch import launch


def run(args: argparse.Namespace) -> None:
    """Train or evaluate, in as many processes as the arguments ask for."""
    launch(main, args)
