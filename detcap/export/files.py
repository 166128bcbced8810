"""Writing a model's graph as ONNX or as `torch.export`'s archive.

Format 1 is the graph and `CaptionGraph.description` as JSON, which has the "version". For ONNX they
are two files in a folder; a .pt2 file holds the second as an extra file. docs/export.md has the
graph's inputs and outputs.
"""

import io
import json
import os
from importlib.util import find_spec
from pathlib import Path

import torch

from ..utils.files import StrPath, write_whole
from .graph import CaptionGraph

GRAPH, VOCABULARY = "model.onnx", "vocabulary.json"


def paths_of(kind: str, target: str) -> list[str]:
    """The files that `write_graph` would write. It raises if that could not work."""
    if kind == "pt2":
        return [target]
    if missing := [name for name in ("onnx", "onnxscript") if find_spec(name) is None]:
        raise ImportError(f"--format onnx needs `pip install {' '.join(missing)}`")
    if os.path.exists(target) and not os.path.isdir(target):
        raise NotADirectoryError(f"{target} is a file; --format onnx writes a folder")
    return [os.path.join(target, name) for name in (GRAPH, VOCABULARY)]


def write_graph(graph: CaptionGraph, kind: str, target: StrPath) -> None:
    """Trace the graph and write it, as "onnx" or "pt2".

    Args:
        graph: the model to trace.
        kind: the format.
        target: a folder for ONNX, and else a file.
    """
    program, description = graph.trace(), json.dumps(graph.description(), ensure_ascii=False)
    if kind == "pt2":
        archive = io.BytesIO()
        torch.export.save(program, archive, extra_files={VOCABULARY: description})
        with write_whole(target) as file:
            file.write(archive.getbuffer())
        return
    from .to_onnx import to_onnx

    content = to_onnx(program)
    with write_whole(Path(target, VOCABULARY)) as words, write_whole(Path(target, GRAPH)) as file:
        words.write(description.encode())
        file.write(content)
        file.flush()
        # A kill between the two files must not leave the new graph with an old one's words.
        Path(target, VOCABULARY).resolve().unlink(missing_ok=True)
