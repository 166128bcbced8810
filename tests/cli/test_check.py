from tests.helpers import write_json


def test_names_reach_the_terminal_as_text(cli, tmp_path):
    captions = write_json(tmp_path / "c.json", [{"file": "\x1b[2Ja.jpg", "prompt": "a dog"}])
    command = "check", "--images", tmp_path, "--captions", captions
    assert '"prompt"' in cli(*command, status=2).err
    output = cli(*command, "--caption-key", "prompt", status=1).out
    assert "\x1b" not in output and r"\x1b[2Ja.jpg" in output


def test_a_declared_set_takes_keys_and_its_files_are_inputs(cli, tmp_path):
    captions = write_json(tmp_path / "c.json", [{"key": "a", "prompt": "a dog"}])
    entry = {"NAME": "toy_keys", "CAPTIONS": str(captions)}
    entry |= {"CAPTION_KEY": "prompt", "PHOTO_KEY": "key"}
    datasets = {"DECLARE": [entry], "TRAIN": ["toy_keys"]}
    command = "check", "--config-file", write_json(tmp_path / "c.yaml", {"DATASETS": datasets})
    assert ["captions", "1"] in [line.split() for line in cli(*command).out.splitlines()]
    assert "is the input" in cli(*command, "--json", captions, "--overwrite", status=2).err
