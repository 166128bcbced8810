"""Runs the op counter on many cases in one process, which it leaves believing in a GPU."""

import functools
import io
import json
import sys
from contextlib import redirect_stdout
from unittest import mock

import count_cuda_ops as tool

from detcap import CaptionBranch, SearchOptions
from detcap.modeling.detectors.rcnn import fixed

TOY = "--config-file", "configs/toy/nbt.yaml"


def count(*argv):
    with redirect_stdout(io.StringIO()) as output:
        status = tool.main(tool.parse(["--size", "128", "192", *argv]))
    return status, output.getvalue()


def planted(boxes, least, nonempty=fixed.nonempty):
    return nonempty(boxes, least * boxes.max().item())


results = {
    f"{name} {work}": count("--config-file", f"configs/{name}.yaml", "--work", work)
    for name in sys.argv[1:]
    for work in ("inference", "training")
}
sampling = functools.partialmethod(CaptionBranch.searches, SearchOptions(samples=2))
with mock.patch.object(CaptionBranch, "searches", sampling):
    results["sampling"] = count(*TOY, "MODEL.CAPTION.HEADS", "['NBT', 'CGO', 'UpDown']")
with mock.patch.object(fixed, "nonempty", planted):
    results["planted"] = count(*TOY)
print(json.dumps(results))
