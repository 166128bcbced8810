#!/usr/bin/env python
"""Train or evaluate a detector with caption heads. Takes Detectron2's usual arguments."""

from detectron2.engine import default_argument_parser

from detcap.engine.experiment import main
from detcap.engine.launch import launch

if __name__ == "__main__":
    launch(main, default_argument_parser().parse_args())
