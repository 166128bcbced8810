"""The `detcap` command with `FeatureSimulator` registered: main.py train ..."""

import sys

import simulated_features  # noqa: F401

import detcap_cli

if __name__ == "__main__":
    sys.exit(detcap_cli.main())
