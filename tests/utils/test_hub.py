import socket
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import RepositoryNotFoundError

from detcap.utils import hub


@pytest.fixture
def client(monkeypatch, tmp_path):
    """Stands in for the hub's client, and lists the files that went over the network."""
    fetched = []

    def cached(repo, name, revision):
        path = tmp_path / revision.replace("main", "c0ffee") / name
        return str(path) if path.exists() else None

    def hf_hub_download(repo, name, revision, token=None):
        if repo == "a/private" and token is False:
            raise RepositoryNotFoundError("401", response=SimpleNamespace(headers={}, request=None))
        assert (token is False) == (repo != "a/private")
        fetched.append((revision, name))
        path = tmp_path / revision.replace("main", "c0ffee") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return str(path)

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hf_hub_download)
    return fetched


def test_the_token_is_sent_only_for_a_private_model(client, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    with pytest.raises(OSError, match="cannot download a/private"):
        hub.download("hf://a/private@1")
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "made-up")
    hub.download("hf://a/private@1"), hub.download("hf://a/public@2")
    assert len(client) == 2


def test_a_cached_model_needs_no_request(monkeypatch, tmp_path):
    (folder := tmp_path / "models--a--b/snapshots" / ("c" * 40)).mkdir(parents=True)
    (folder / "model.safetensors").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it used the network"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)  # even offline it asks the hub
    assert hub.download(f"hf://a/b@{'c' * 40}") == str(folder)


def test_known_models_are_pinned_and_downloaded_once(client, tmp_path):
    pinned = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
    for _ in range(2):
        assert hub.download("hf://facebook/detr-resnet-50") == str(tmp_path / pinned)
    hub.download("hf://facebook/detr-resnet-50@v2")
    assert client == [(pinned, "model.safetensors"), ("v2", "model.safetensors")]


def test_all_files_come_from_one_commit(client, tmp_path):
    assert hub.download("hf://a/b", ["onnx/x", "y"]) == str(tmp_path / "c0ffee")
    assert client == [("main", "onnx/x"), ("c0ffee", "y")]


def test_a_folder_must_hold_the_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"folder with model\.safetensors"):
        hub.download(str(tmp_path))
    (tmp_path / "model.safetensors").touch()
    assert hub.download(str(tmp_path)) == str(tmp_path)


def test_a_dropped_download_names_the_model_the_cause_and_the_way_out(monkeypatch):
    def dropped(*args, **options):
        raise RuntimeError("peer closed connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", dropped)
    with pytest.raises(OSError, match=r"a/b \(.*peer closed connection\)\. Try again, or download"):
        hub.download("hf://a/b")
