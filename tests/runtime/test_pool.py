"""Streams, graph lifetimes and recovery: against a model of PyTorch's capture, and on a GPU."""

import gc
import itertools
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from detcap.runtime import pool
from detcap.runtime.graphs import GraphCache
from detcap.runtime.pool import GraphPool

CPU = torch.device("cpu")


@pytest.fixture
def cuda(monkeypatch):
    """The states that CUDAGraph.cpp of PyTorch 2.10 to 2.12 goes through."""
    state = SimpleNamespace(stream=0, pools=set(), generator=False, spoilt=False, freed=[])
    streams, handles = itertools.cycle(range(1, pool.STREAMS + 1)), itertools.count()

    class Graph:
        ended = False

        def pool(self):
            if not self.ended:
                raise RuntimeError("without a preceding successful capture")

        def replay(self):
            assert self not in state.freed

        def reset(self):
            assert not state.pools, "freed during a capture"
            state.freed.append(self)

    @contextmanager
    def on_stream(stream):
        before, state.stream = state.stream, stream
        try:
            yield
        finally:
            state.stream = before

    @contextmanager
    def capture(graph, handle, stream, mode):
        before, state.stream, state.generator, state.spoilt = state.stream, stream, True, False
        state.pools.add(handle)
        try:
            yield
        finally:
            if state.spoilt:
                raise RuntimeError("operation failed due to a previous error during capture")
            state.pools.remove(handle)
            state.stream, state.generator, graph.ended = before, False, True

    fakes = {"CUDAGraph": Graph, "graph": capture, "stream": on_stream, "device": nullcontext}
    fakes |= {"Stream": lambda _: next(streams), "graph_pool_handle": lambda: next(handles)}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    ends = {
        "_cuda_endAllocateToPool": lambda _, x: state.pools.remove(x),
        "_cuda_releasePool": slice,
    }
    for name, fake in ends.items():
        monkeypatch.setattr(torch._C, name, fake, raising=False)
    for name, empty in ("_taken", set()), ("_retired", []), ("_broken", []):
        monkeypatch.setattr(pool, name, empty)
    return state


@pytest.mark.parametrize("spoilt", [False, True])
def test_a_failed_capture_leaves_nothing_capturing(cuda, spoilt):
    def fail():
        cuda.spoilt = spoilt
        raise RuntimeError("no")

    with pytest.raises(RuntimeError):
        GraphPool(CPU).record(fail)
    assert (cuda.stream, cuda.pools, cuda.generator, gc.isenabled()) == (0, set(), False, True)


def test_graphs_are_freed_together_and_never_during_a_capture(cuda):
    first = GraphPool(CPU)
    replays = [first.record(tuple)[1] for _ in range(2)]
    del first, replays[0]
    replays[0]()
    assert not cuda.freed

    def drop_the_other():
        replays.clear()
        return gc.isenabled(), len(cuda.freed)

    second = GraphPool(CPU)
    assert second.record(drop_the_other)[0] == (False, 0)
    assert len(cuda.freed) == 2


def test_live_pools_never_share_a_stream(cuda):
    kept = GraphPool(CPU)
    used = [GraphPool(CPU).record(lambda: cuda.stream)[0] for _ in range(2 * pool.STREAMS)]
    assert kept.record(lambda: cuda.stream)[0] not in used


@pytest.mark.gpu
def test_a_gpu_works_after_a_capture_that_cuda_refuses():
    def waits(x):
        x = x + torch.rand_like(x)
        torch.cuda.current_stream().synchronize()  # no operator, so only the capture finds it
        return x

    def noisy(x):
        return torch.rand_like(x) @ x

    x, earlier, spoilt, later = torch.ones(8, 8, device="cuda"), *(GraphCache() for _ in range(3))
    earlier.capture(noisy, x)
    spoilt.capture(waits, x)
    later.capture(noisy, x)
    assert spoilt.failure and (len(earlier), len(spoilt), len(later)) == (1, 0, 1)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.empty_cache()
    assert all(y.min() > 0 for y in (spoilt.replay(waits, x), earlier.replay(noisy, x)))


@pytest.mark.gpu
def test_freeing_one_models_graphs_spares_anothers():
    x, kept = torch.rand(4096, 640, device="cuda").bfloat16(), GraphCache()

    def product(x):
        return x.T @ x

    kept.capture(product, x)
    for _ in range(pool.STREAMS + 1):
        GraphCache().capture(product, x)
    torch.cuda.empty_cache()
    torch.testing.assert_close(kept.replay(product, x + 1), product(x + 1))
    assert len(kept) == 1
