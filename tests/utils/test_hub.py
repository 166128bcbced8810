import pytest

from detcap.utils import hub


@pytest.fixture
def client(monkeypatch, tmp_path):
    """Stands in for the hub's client, and lists the files that went over the network."""
    fetched = []

    def hf_hub_download(repo, name, revision, local_files_only):
        path = tmp_path / revision.replace("main", "c0ffee") / name
        if not local_files_only:
            fetched.append((revision, name))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        return str(path.resolve(strict=True))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", hf_hub_download)
    return fetched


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
    def dropped(*args, local_files_only, **options):
        raise FileNotFoundError if local_files_only else RuntimeError("peer closed connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", dropped)
    with pytest.raises(OSError, match=r"a/b \(.*peer closed connection\)\. Try again, or download"):
        hub.download("hf://a/b")
