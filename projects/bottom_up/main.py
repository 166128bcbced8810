"""The `detcap` command with the detector `GivenRegions` registered: main.py train ..."""

import sys

import given_regions  # noqa: F401

import detcap_cli

if __name__ == "__main__":
    sys.exit(detcap_cli.main())
