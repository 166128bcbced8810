"""Runs before tests/conftest.py imports anything that imports Triton."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Tests of the built-in data sets lay out their own files.
os.environ.pop("DETECTRON2_DATASETS", None)
