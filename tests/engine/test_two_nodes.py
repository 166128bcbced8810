"""torchrun as two nodes on loopback: one is killed, and the run is resumed."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, SMALL, read_json, train_net


@contextlib.contextmanager
def two_nodes(folder, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    python, *script = train_net("toy/nbt.yaml", *arguments)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    nodes = []
    try:
        for rank in range(2):
            flags = "--nnodes=2", "--nproc-per-node=1", f"--node-rank={rank}"
            flags += "--master-addr=127.0.0.1", f"--master-port={port}"
            with open(folder / f"node{rank}.txt", "a") as log:
                command = [python, "-m", "torch.distributed.run", *flags, *script]
                nodes.append(subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log))
        yield nodes
    finally:
        for node in nodes:
            kill(node)


def kill(node):
    """torchrun starts its workers in sessions of their own."""
    if node.poll() is None:
        for worker in Path(f"/proc/{node.pid}/task/{node.pid}/children").read_text().split():
            os.kill(int(worker), signal.SIGKILL)
        node.kill()
    node.wait()


@pytest.mark.quality
def test_a_node_is_killed_and_the_run_resumes(scenes, tmp_path):
    output = tmp_path / "run"
    options = *SMALL, "DATASETS.ROOT", scenes, "MODEL.CAPTION.LEXICON", scenes / "lexicon.txt"
    options += "OUTPUT_DIR", output, "MODEL.DEVICE", "cpu", "SOLVER.CHECKPOINT_PERIOD", 5
    with two_nodes(tmp_path, "--resume", *options, "SOLVER.MAX_ITER", 5000) as (first, second):
        while first.poll() is None and not (output / "last_checkpoint").exists():
            time.sleep(0.05)
        kill(second)
        assert first.wait(300) != 0  # it does not wait for the dead node
    steps = torch.load(output / (output / "last_checkpoint").read_text())["iteration"] + 1

    with two_nodes(tmp_path, "--resume", *options, "SOLVER.MAX_ITER", steps + 5) as nodes:
        assert [node.wait(600) for node in nodes] == [0, 0]
    assert f"Starting training from iteration {steps}" in (tmp_path / "node0.txt").read_text()
    optimizers = torch.load(output / "model_final.pth")["trainer"]["optimizer"].values()
    assert {int(x["step"]) for o in optimizers for x in o["state"].values()} == {steps + 5}
    assert len(read_json(output / "inference/toy_val/caption_results.json")) == 7
