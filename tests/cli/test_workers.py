import json
import multiprocessing
import os
import signal
from multiprocessing.connection import Connection

import pytest
import torch

from detcap.cli.workers import count_workers, in_workers
from detcap.predict.result import Result
from tests.helpers import photo

CPU = torch.device("cpu")


@pytest.fixture
def caption(cli, tiny_weights, tmp_path):
    for seed in range(9):
        photo(seed).save(tmp_path / f"{seed}.png")

    def run(*args, **options):
        output = cli(
            "caption", "--weights", tiny_weights, tmp_path, "--jsonl", "-", *args, **options
        )
        return [json.loads(line) for line in output.out.splitlines()]

    return run


@pytest.mark.parametrize(
    "options", [(), ("--precision", "int8"), ("--sample", 2, "--seed", 3, "--batch-size", 2)]
)
def test_workers_give_the_records_of_one_process_in_order(caption, tmp_path, options):
    for name in "0.png", "5.png":
        (tmp_path / name).write_bytes(b"")
    shared, alone = (caption("--workers", n, *options, status=1) for n in (3, 1))
    assert shared == alone and sum("error" in x for x in shared) == 2 and len(shared) == 9


def test_the_first_photo_runs_here_and_workers_draw_their_own_random_numbers():
    both = multiprocessing.get_context("fork").Barrier(2)

    def work(photos):
        if photos != [0]:
            both.wait(60)
        yield Result(None, os.getpid(), int(torch.randint(2**60, ())))

    first, *others = in_workers(work, [0, 1, 2], 2, 1)
    assert first.width == os.getpid() and len({x.width for x in (first, *others)}) == 3
    assert others[0].height != others[1].height


def die_while_sending():
    def send_half(pipe, data):
        os.write(pipe.fileno(), bytes(data[: len(data) // 2]))
        os.kill(os.getpid(), signal.SIGKILL)

    Connection._send = send_half  # in the worker alone


def fail():
    raise ValueError("its own words")


@pytest.mark.parametrize(
    "mishap, kind, words",
    [
        (fail, ValueError, "^its own words$"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), OSError, "fewer --workers, and --resume"),
        (die_while_sending, OSError, "a worker was killed"),
    ],
)
def test_a_workers_failure_is_reported_and_leaves_no_process(mishap, kind, words):
    def work(photos):
        if photos == [5]:
            mishap()
        yield Result(str(photos[0]))

    done, before = [], set(multiprocessing.active_children())
    with pytest.raises(kind, match=words):
        for result in in_workers(work, list(range(40)), 2, 1):
            done.append(result.file)
    assert done and done == list("01234")[: len(done)]
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize(
    "threads, photos, device, expected",
    [(2, 400, "cpu", 2), (64, 400, "cpu", 8), (4, 15, "cpu", 1), (4, 400, "cuda", 1)],
)
def test_the_usual_number_of_workers(monkeypatch, threads, photos, device, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert count_workers(None, photos, torch.device(device)) == expected


def test_impossible_workers_are_refused():
    with pytest.raises(ValueError, match="--workers is 0"):
        count_workers(0, 9, CPU)
    with pytest.raises(ValueError, match="--device cpu"):
        count_workers(2, 9, torch.device("cuda"))
