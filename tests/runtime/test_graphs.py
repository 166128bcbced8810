"""The graph cache on small functions: keys, the check of the first replay, and failures."""

import itertools
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from detcap.runtime import graphs
from detcap.runtime.graphs import GraphCache

PATIENCE = GraphCache.patience


@pytest.fixture
def x(graph_device, monkeypatch):
    monkeypatch.setattr(GraphCache, "patience", 0)
    monkeypatch.setattr(graphs, "_caches", weakref.WeakSet())  # not those of earlier tests
    return torch.arange(4.0, device=graph_device[1])


@dataclass(frozen=True)
class Options:
    power: int


def double(x):
    return x * 2


def test_values_beside_the_tensors_select_the_graph(x):
    def raised(x, options, names):
        return dict.fromkeys(names, x**options.power)

    cache = GraphCache()
    for power, names in [(2, ("a",)), (3, ("a",)), (3, ("a", "b"))] * 2:
        x = x + 1
        torch.testing.assert_close(
            cache.run(raised, x, Options(power), names), dict.fromkeys(names, x**power)
        )
    assert len(cache) == 3


def test_methods_of_two_objects_have_their_own_graphs(x):
    cache, layers = GraphCache(), [torch.nn.Linear(4, 4, device=x.device) for _ in range(2)]
    for layer in layers:
        torch.testing.assert_close(cache.run(layer.forward, x), layer(x))


def test_random_numbers_are_those_of_an_eager_run(x):
    def noisy(x):
        return torch.dropout(x + torch.rand_like(x), 0.5, True), torch.rand_like(x).argsort()

    cache = GraphCache()
    torch.manual_seed(0)
    replayed = [cache.run(noisy, x) for _ in range(3)]
    torch.manual_seed(0)
    torch.testing.assert_close(replayed, [noisy(x) for _ in range(3)])
    assert len(cache) == 1


def test_side_effects_are_undone(x):
    cache, total = GraphCache(), torch.zeros_like(x)

    def add(x):
        return total.add_(x) + 0

    cache.capture(add, x, undo=total.zero_)
    assert len(cache) == 1 and not total.any()
    cache.replay(add, x)
    assert cache.replay(add, x).tolist() == [0, 2, 4, 6]


def test_a_replay_that_differs_is_not_used(x, caplog):
    cache, counter = GraphCache(), itertools.count()

    def counting(x):
        return x + next(counter)

    first, second = cache.run(counting, x), cache.run(counting, x)
    assert (second - first).tolist() == [1] * 4 and len(cache) == 0
    assert caplog.text.count("replaying counting differs from running it") == 1


def test_short_jobs_stay_eager_and_long_ones_are_captured(x):
    cache, announced = GraphCache(), GraphCache()
    cache.patience = announced.patience = PATIENCE
    results = [cache.run(double, x, eager=lambda: "eager") for _ in range(PATIENCE + 1)]
    assert PATIENCE >= 20 and results[:-1] == ["eager"] * PATIENCE and len(cache) == 1
    for _ in range(graphs.LONG_JOB):
        cache.run(double, x)
    for captured in 1, 1, 2:  # even now, not a shape that may never come again
        cache.run(double, x[:2])
        assert len(cache) == captured

    for calls, captured in (20, 0), (5000, 1):
        announced.expect(calls)
        for _ in range(3):
            announced.run(double, x)
        assert len(announced) == captured


def test_host_reads_are_looked_for_once_for_each_kind_of_call(x):
    runs = []

    def counted(x, reads):
        runs.append(len(x))
        return x[x > 0] if reads else x * 2

    cache = GraphCache()
    for size in 4, 3, 2:
        cache.run(counted, x[:size], False)
    assert runs == [4, 4, 4, 3, 3, 2, 2]  # one to warm up, and one to record
    cache.run(counted, x, True)
    assert "waits for the device" in cache.failure


def failing_captures(monkeypatch, *errors):
    record, errors = GraphCache._record, list(errors)

    def fail(self, call, device):
        if errors:
            raise errors.pop(0)
        return record(self, call, device)

    monkeypatch.setattr(GraphCache, "_record", fail)


def test_a_failed_capture_falls_back_to_eager_code(x, monkeypatch, caplog):
    cache = GraphCache()
    cache.run(double, x)
    failing_captures(monkeypatch, RuntimeError("operation not permitted"))
    assert cache.run(double, x[:2]).tolist() == [0, 2]
    assert cache.run(double, x + 1).tolist() == [2, 4, 6, 8]
    assert len(cache) == 0 and caplog.text.count("operation not permitted") == 1


@pytest.mark.parametrize("kind", ["allocator", "hidden", "instantiation"])
def test_too_little_memory_for_one_graph_leaves_graphs_on(x, monkeypatch, caplog, kind):
    error = torch.OutOfMemoryError()
    if kind == "instantiation":
        error = torch.AcceleratorError("CUDA error: out of memory")
    if kind == "hidden":
        error = RuntimeError("CUDA error: operation failed due to a previous error during capture")
        error.__context__ = torch.OutOfMemoryError()
    cache = GraphCache()
    failing_captures(monkeypatch, error)
    for _ in range(2):
        assert cache.run(double, x).tolist() == [0, 2, 4, 6]
    assert caplog.text.count("Out of GPU memory") == 1 and "IMS_PER_BATCH" in caplog.text
    cache.run(double, x[:2])
    assert len(cache) == 1 and cache.failure is None


def test_graphs_give_way_to_eager_work_and_come_back(x):
    cache = GraphCache()

    def hungry(x):
        capturing = getattr(cache, "in_capture", False)
        if len(cache) and not capturing:
            raise torch.OutOfMemoryError
        return x * 2

    record = cache._record

    def in_the_pool(call, device):
        cache.in_capture = True
        try:
            return record(call, device)
        finally:
            cache.in_capture = False

    cache._record = in_the_pool
    for size, held in (4, 1), (2, 1), (4, 2):
        assert cache.run(hungry, x[:size]).tolist() == [0, 2, 4, 6][:size]
        assert len(cache) == held


def test_too_little_memory_for_eager_work_is_an_error(x):
    def hungry(x):
        raise torch.OutOfMemoryError

    cache = GraphCache()
    with pytest.raises(torch.OutOfMemoryError):
        cache.run(hungry, x)
    cache.run(double, x)
    assert len(cache) == 1


def test_two_caches_never_work_at_once(x):
    busy, overlaps = threading.Lock(), []

    def slow(x):
        if not busy.acquire(blocking=False):
            overlaps.append(1)
            return x * 2
        threading.Event().wait(0.01)
        busy.release()
        return x * 2

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: GraphCache().run(slow, x + i)[0].item(), range(4)))
    assert results == [0, 2, 4, 6] and not overlaps


def test_any_order_of_calls_gives_the_eager_results(x):
    def mix(x, y, shift):
        return x.sum() + y * shift

    cache, rng, kept = GraphCache(), random.Random(0), []
    cache.patience = 1
    for _ in range(150):
        args = *(torch.rand(rng.choice([1, 3, 9]), device=x.device) for _ in "xy"), rng.randrange(2)
        kept.append((cache.run(mix, *args), mix(*args)))
        if rng.random() < 0.03:
            cache.clear()
    torch.testing.assert_close(*zip(*kept, strict=True))
    assert len(cache) > 0
