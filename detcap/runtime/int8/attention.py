"""Attention between int8 layers. It stays in fp32, where ONNX Runtime's kernel is the faster."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...utils.store import cached
from .sessions import GraphWriter, start_session

# With fewer queries, the call would cost more than it saves.
MIN_QUERIES = 64
_INPUTS = "query", "key", "value"


def attention(*args: Any) -> Tensor:
    """`F.scaled_dot_product_attention` without gradients."""
    query, kinds = args[0], {(x.shape[:2], x.shape[-1], x.dtype) for x in args[:3]}
    fits = len(args) == 3 and len(kinds) == 1 and query.ndim == 4 and query.dtype == torch.float32
    if not fits or query.shape[2] < MIN_QUERIES:
        return F.scaled_dot_product_attention(*args)
    flat = (x.detach().transpose(1, 2).flatten(2).contiguous().numpy() for x in args)
    session = _session(query.shape[1], torch.get_num_threads())
    (result,) = session.run(None, dict(zip(_INPUTS, flat, strict=True)))
    return torch.from_numpy(result).unflatten(2, (query.shape[1], -1)).transpose(1, 2)


@functools.cache
def _session(heads: int, threads: int) -> Any:
    def write() -> bytes:
        graph = GraphWriter()
        result = graph.node("MultiHeadAttention", *_INPUTS, contributed=True, num_heads=heads)
        return graph.finish(dict.fromkeys(_INPUTS, np.float32), [result])

    # It is tiny, but writing it would import `onnx`.
    return start_session(cached(lambda: ["attention", heads], write), threads)
