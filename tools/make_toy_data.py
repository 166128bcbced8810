#!/usr/bin/env python
"""Generate the toy scenes that configs/toy/ trains on."""

import argparse
import os
import re

from detcap.data.toy import KINDS, write_toy_scenes
from detcap.utils.outputs import Kind, Output, check_outputs

_START = rf'{next(iter(KINDS))}\b|{{"images": \[{{"id": 1, "file_name": "[a-z]+_00001\.png"'
_TOY = Kind("toy data", lambda file: re.match(_START.encode(), file.read(100)))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="datasets/toy")
    folder = parser.parse_args().folder
    names = [f"{x}_{y}.json" for x in ("captions", "instances") for y in ("train", "val", "test")]
    paths = [os.path.join(folder, name) for name in (*names, "lexicon.txt")]
    check_outputs([Output(parser.prog, path, _TOY) for path in paths], [])
    write_toy_scenes(folder)
