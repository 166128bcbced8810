#!/usr/bin/env python
"""Generate the toy scenes that configs/toy/ trains on."""

import argparse

from detcap.data.toy import write_toy_scenes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="datasets/toy")
    write_toy_scenes(parser.parse_args().folder)
