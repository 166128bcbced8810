"""`detcap train`"""

import argparse

from ..engine.experiment import main
from ..engine.launch import launch


def run(args: argparse.Namespace) -> None:
    launch(main, args)
