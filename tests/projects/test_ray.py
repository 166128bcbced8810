"""projects/ray on real clusters, all on loopback. Each start takes seconds, hence the mark."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib.util import find_spec
from unittest import mock

import pytest

from tests.helpers import ROOT, photo, run

pytestmark = [
    pytest.mark.quality,
    pytest.mark.skipif(find_spec("ray") is None, reason="needs the extra `ray`"),
]
pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes with one core each."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.cluster_utils import Cluster

    checks = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    with tempfile.TemporaryDirectory() as folder:
        nodes = Cluster()
        try:
            with mock.patch("ray._private.node.Node.start_api_server"):  # as caption.py does
                nodes.add_node(include_dashboard=False, temp_dir=folder, _system_config=checks)
            nodes.add_node()
            assert nodes.address.startswith("127.0.0.1:")
            monkeypatch.setenv("RAY_ADDRESS", nodes.address)
            yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture
def job(tiny_weights, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    class Job:
        out, log = tmp_path / "out", tmp_path / "log"

        @contextlib.contextmanager
        def started(self, source, *options):
            script, model = ROOT / "projects/ray/caption.py", ("--weights", tiny_weights)
            command = sys.executable, script, source, self.out, *model, "--save-every", 0, *options
            with open(self.log, "w") as log:
                process = subprocess.Popen(map(str, command), stdout=log, stderr=log)
            try:
                yield process
            finally:
                process.kill()
                process.wait()

        def run(self, *arguments, status=0):
            with self.started(*arguments) as process:
                assert process.wait(200) == status, self.log.read_text()[-4000:]
            return self.log.read_text()

        def rows(self):
            return [
                x for part in self.out.glob("*.parquet") for x in pq.read_table(part).to_pylist()
            ]

        def wait_for(self, count, process):
            deadline = time.monotonic() + 120
            while len(self.rows()) < count:
                assert process.poll() is None and time.monotonic() < deadline, self.log.read_text()
                time.sleep(0.2)

    return Job()


@pytest.fixture
def photos(cli, tiny_weights, tmp_path):
    """Writes photos, of which the first is broken. Returns their folder and the command's rows."""

    def write(count):
        (folder := tmp_path / "photos").mkdir()
        for seed in range(count):
            photo(seed).save(folder / f"{seed:03}.png")
        (folder / "000.png").write_bytes(b"junk")
        lines = cli("caption", folder, "--weights", tiny_weights, "--jsonl", "-", status=1).out
        firsts = [(x, x.get("captions", [{}])[0]) for x in map(json.loads, lines.splitlines())]
        return folder, [
            (os.path.basename(x["file"]), y.get("text"), y.get("groundings"), x.get("detections"))
            for x, y in firsts
        ]

    return write


def essence(rows):
    assert all(bool(x["error"]) == (x["caption"] is None) for x in rows)
    keys = "caption", "groundings", "detections"
    return sorted((os.path.basename(x["file"]), *map(x.get, keys)) for x in rows)


def actors_of(node):
    import psutil  # Ray brings it

    below = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
    return [x for x in below if "MapWorker" in "".join(x.cmdline())]


def test_a_local_ray_gives_the_commands_captions_and_a_rerun_skips_them(job, photos):
    folder, expected = photos(10)
    (folder / "009.png").rename(away := folder.with_name("away"))
    assert "9 are new, 1 of them" in job.run(folder, "--actors", 1)
    away.rename(folder / "009.png")
    assert "9 rows were there; 1 are new" in job.run(folder, "--actors", 1)
    assert essence(job.rows()) == expected
    assert "other OUT" in job.run(folder, "--weights", "layout", status=1)
    (folder / "a.tar").touch()
    assert "--kind" in job.run(folder, status=1)


def test_shards_on_two_nodes_and_a_damaged_one(job, photos, cluster, tmp_path):
    folder, expected = photos(12)
    paths, shards = sorted(folder.iterdir()), tmp_path / "shards"
    shards.mkdir()
    for name, mode, part in ("a.tar", "w", paths[:4]), ("b.tgz", "w:gz", paths[4:8]):
        with tarfile.open(shards / name, mode) as tar:
            for path in part:
                tar.add(path, f"x/{path.name}")
                tar.add(__file__, f"x/{path.stem}.txt")
    (shards / "c.tar").write_bytes(b"junk")
    plain = [{"file": x.name, "image": x.read_bytes()} for x in paths[8:10]]
    nested = [{"image": {"path": x.name, "bytes": x.read_bytes()}} for x in paths[10:]]
    for name, rows in ("d", plain), ("e", nested):
        pq.write_table(pa.Table.from_pylist(rows), shards / f"{name}.parquet")
    job.run(shards, "--kind", "tar", "--batch-size", 3)
    job.run(shards, "--kind", "parquet")
    assert "13 rows were there; 0 are new" in job.run(shards, "--kind", "tar", "--actors", 1)
    assert essence(job.rows()) == [*expected, ("c.tar", None, None, None)]


def test_the_docs_example_and_a_model_that_is_missing(job, photos, cluster, tiny_weights):
    folder, expected = photos(3)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.S)
    code = code.replace('"starter"', repr(str(tiny_weights)))
    output = run([sys.executable, "-c", code.replace("/data/photos", str(folder))])
    assert all(f"'caption': {text!r}" in output for _, text, *_ in expected)
    assert "gone.pth" in job.run(folder, "--weights", "gone.pth", "--actors", 1, status=1)


def test_each_photo_has_one_row_whatever_is_killed(job, photos, cluster):
    folder, expected = photos(480)
    with job.started(folder) as process:
        job.wait_for(24, process)  # and then the script is killed
    before = len(job.rows())
    with job.started(folder) as process:
        job.wait_for(before + 24, process)
        (node,) = cluster.worker_nodes
        (actor,), (other,) = actors_of(cluster.head_node), actors_of(node)
        actor.kill()
        job.wait_for(len(job.rows()) + 24, process)
        cluster.remove_node(node, allow_graceful=False)  # and none takes its place
        with contextlib.suppress(Exception):
            other.kill()
        assert len(job.rows()) < len(expected)
        assert process.wait(200) == 0
    assert f"{before} rows were there; {480 - before} are new" in job.log.read_text()
    assert essence(job.rows()) == expected
