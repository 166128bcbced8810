#!/usr/bin/env python
"""Generate the toy scenes that configs/toy/ trains on."""

import argparse
import os

from detcap.cli.outputs import check_outputs
from detcap.data.toy import write_toy_scenes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="datasets/toy")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier toy data")
    args = parser.parse_args()
    names = [f"{x}_{y}.json" for x in ("captions", "instances") for y in ("train", "val", "test")]
    paths = [os.path.join(args.folder, name) for name in (*names, "lexicon.txt")]
    check_outputs([(parser.prog, path) for path in paths], [], args.overwrite)
    write_toy_scenes(args.folder)
