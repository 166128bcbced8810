"""Stored annotations against the same files read directly."""

import multiprocessing
import os
import pickle
import shutil
import time
import uuid
from multiprocessing import popen_spawn_posix, reduction
from unittest import mock

import pytest
from detectron2.data import DatasetCatalog

from detcap.data import catalog
from detcap.data.audit import bad_photos
from detcap.data.build import load_test_records
from detcap.data.catalog import Source, records_of, register_source
from detcap.data.readers.sources import load_dataset
from detcap.data.vocabulary import new_language
from detcap.text.language import Language
from detcap.text.tokenizer import TOKENIZER_REGISTRY
from detcap.utils import store
from tests.helpers import photo, tiny_config, write_json

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DETCAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/store"


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for i in range(6):
        photo(i, (8, 8)).save(folder / f"{i}.bmp")
        (folder / f"{i}.txt").write_text(f"a dog {i}")
    (tmp_path / "c.csv").write_text("".join(f"{i}.bmp,a dog {i}\n" for i in range(6)) + "5.bmp,\n")
    return folder


def started(captions, images, part=None, instances=None, split=None):
    """A data set as a new process would have it, and whether its files were parsed."""
    catalog._packed.cache_clear()
    with mock.patch.object(catalog, "load_dataset", wraps=load_dataset) as read:
        classes = () if instances else ["dog"]
        source = Source.of_files(str(captions), str(images), instances, split, classes)
        register_source(name := uuid.uuid4().hex, source, part)
        records_of(name)
    return name, read.called


def rewrite(path, old, new):
    """An edit that leaves the size and the time of modification as they were."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_second_start_parses_nothing_and_has_the_same_records(scenes):
    files = [str(scenes / x) for x in ("captions_train.json", "images", "instances_train.json")]
    for first in True, False:
        name, parsed = started(*files[:2], instances=files[2])
        assert parsed == first
        assert repr(DatasetCatalog.get(name)) == repr(load_dataset(*files).records)
        DatasetCatalog.get(name)[0]["captions"].clear()  # no one else's copy
        os.utime(files[0])


def test_reading_anew_gives_the_files_warnings_again(images, caplog):
    name, _ = started(images.parent / "c.csv", images)
    caplog.clear()
    assert list(records_of(name, anew=True)) == list(records_of(name))
    assert caplog.text.count("without a caption") == 1


@pytest.mark.parametrize("captions", ["c.csv", "images"])
def test_no_change_on_the_disk_goes_unseen(images, captions):
    captions = images.parent / captions
    changes = [
        lambda: rewrite(captions if captions.is_file() else images / "2.txt", b"dog", b"cat"),
        lambda: os.renames(images / "1.bmp", images / "deep/1.bmp"),
        lambda: os.renames(images / "deep/1.bmp", images / "other/1.bmp"),
        lambda: shutil.copy(images / "0.bmp", images / "3.png") and (images / "3.bmp").unlink(),
        lambda: os.renames(images / "other/1.bmp", images / "1.bmp"),
    ]
    started(captions, images)
    for change in changes:
        change()
        name, _ = started(captions, images)
        assert DatasetCatalog.get(name) == load_dataset(str(captions), str(images)).records


def test_parts_follow_the_split_and_the_photos(images, tmp_path):
    def val(split=None):
        name, _ = started(tmp_path / "c.csv", images, "val", split=split)
        return name, [os.path.basename(x["file_name"]) for x in records_of(name)]

    name, (first, second) = val()
    assert not bad_photos(records_of(name))
    rewrite(images / first, b"BM", b"XX")
    assert first in bad_photos(records_of(name))[0]
    assert first not in val()[1] and second in val()[1]

    (lists := tmp_path / "lists").mkdir()
    (lists / "val.txt").write_text("1.bmp"), (lists / "test.txt").write_text("2.bmp")
    assert val(str(lists))[1] == ["1.bmp"]
    rewrite(lists / "val.txt", b"1", b"4")
    assert val(str(lists))[1] == ["4.bmp"]


def test_the_vocabulary_follows_its_options_and_a_users_tokenizer(images, monkeypatch):
    name, _ = started(images, images)

    def words(*options):
        cfg = tiny_config("DATASETS.TRAIN", (name,), "MODEL.CAPTION.MIN_WORD_COUNT", 2, *options)
        return new_language(cfg).vocabulary.words[2:]

    assert words() == ["a", "dog"] and len(words("MODEL.CAPTION.MIN_WORD_COUNT", 1)) == 8
    with mock.patch.object(Language, "from_captions", side_effect=AssertionError):
        assert words() == ["a", "dog"]
    for ending in "x", "y":
        own = lambda text, ending=ending: [x + ending for x in text.split()]  # noqa: E731
        monkeypatch.setitem(TOKENIZER_REGISTRY._obj_map, "own", own)
        assert f"a{ending}" in words("MODEL.CAPTION.TOKENIZER", "own")


def test_given_boxes_follow_their_file(images, tmp_path):
    name, _ = started(images, images)
    entry = {"file_name": "4.bmp", "bbox": [1, 1, 4, 4], "score": 0.5, "label": "dog"}
    write_json(path := tmp_path / "boxes.json", [entry])
    cfg = tiny_config("DATASETS.TEST", (name,), "DATASETS.DETECTION_FILES_TEST", (str(path),))
    for score in 0.5, 0.7:
        found = [[x["score"] for x in r["detections"]] for r in load_test_records(cfg, name)]
        assert found == [[], [], [], [], [score], []]
        rewrite(path, b"0.5", b"0.7")


def test_any_damage_is_mended(cache):
    work = mock.Mock(return_value=["a", {"b": 1.5}])
    store.cached_list(lambda: ["other"], lambda: ["wrong"])
    other = (path := next(cache.iterdir())).read_bytes()
    path.unlink()
    store.cached_list(list, work)
    whole = (path := next(cache.iterdir())).read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(0, len(whole), 9)]
    for content in b"", whole[:20], whole[:-1], whole + b"0", other, *flipped:
        path.write_bytes(content)
        assert list(store.cached_list(list, work)) == work.return_value
        assert path.read_bytes() == whole


def test_an_entry_runs_no_code():
    with pytest.raises(pickle.UnpicklingError, match="getpid"):
        store.cached(list, lambda: os.getpid)


def test_a_folder_that_cannot_be_written_only_costs_time(images, cache, caplog):
    cache.parent.write_text("a file in its place")
    name, _ = started(images, images)
    assert len(DatasetCatalog.get(name)) == 6 and "set DETCAP_CACHE" in caplog.text


def test_a_file_that_changes_while_it_is_read_is_not_kept(tmp_path, cache):
    (path := tmp_path / "a").write_text("old")
    store.cached(lambda: [store.content_of(str(path))], lambda: path.write_text("new"))
    assert not list(cache.iterdir())


def test_the_least_used_entries_go_and_stay_readable_where_they_are_open(cache, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 3500)

    def entry(letter, size=1000):
        work = mock.Mock(return_value=[letter * size])
        items = store.cached_list(lambda: [letter], work)
        for path in cache.iterdir():  # as if a minute passed
            os.utime(path, (0, path.stat().st_mtime - 60))
        assert sum(x.stat().st_size for x in cache.iterdir()) <= 3500
        return items, work.called

    held = {letter: entry(letter)[0] for letter in "abcad"}
    assert entry("e", 4000)[0][0] == "e" * 4000
    assert [entry(letter)[1] for letter in "acdb"] == [False, False, False, True]
    assert held["b"][0] == "b" * 1000


def test_of_several_processes_one_does_the_work(tmp_path):
    def work():
        (tmp_path / f"worked {os.getpid()}").touch()
        time.sleep(0.3)
        return "done"

    def run():
        os._exit(store.cached(list, work) != "done")

    processes = [multiprocessing.get_context("fork").Process(target=run) for _ in range(3)]
    for step in "start", "join":
        for process in processes:
            getattr(process, step)()
    assert [x.exitcode for x in processes] == [0] * 3 and len(list(tmp_path.glob("worked*"))) == 1


def test_a_spawned_worker_gets_the_open_file(cache):
    items = store.cached_list(list, lambda: ["a" * 10_000])
    shutil.rmtree(cache)
    popen = mock.Mock(duplicate_for_child=os.dup, DupFd=popen_spawn_posix._DupFd)
    with mock.patch("multiprocessing.context.get_spawning_popen", return_value=popen):
        sent = reduction.ForkingPickler.dumps(items)
    assert len(sent) < 1000 and list(pickle.loads(sent)) == list(items)
    assert list(pickle.loads(pickle.dumps(items))) == list(items)
