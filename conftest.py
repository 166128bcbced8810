"""Runs before tests/conftest.py imports anything that imports Triton."""

import os
import tempfile

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Tests of the built-in data sets lay out their own files.
os.environ.pop("DETECTRON2_DATASETS", None)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Never the user's own. Processes that tests start inherit it.
_cache = tempfile.TemporaryDirectory(prefix="detcap-cache-")
os.environ["DETCAP_CACHE"] = _cache.name
