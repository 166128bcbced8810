"""docs/tutorial.md, followed as it is written, with the toy model's detector."""

import re
import shlex
import shutil

import torch
from detectron2.config import get_cfg

from detcap.checkpoint.export import stored_config
from detcap.utils.stored import read_stored
from tests.helpers import ROOT, TOY_MODEL, read_json

# The toy backbone has no res5, and the test has no time for 3,000 steps.
SHORTER = (
    *("MODEL.CAPTION.REGIONS.IN_FEATURE", "res3", "DATALOADER.NUM_WORKERS", 0),
    *("SOLVER.MAX_ITER", 40, "SOLVER.WARMUP_ITERS", 5, "SOLVER.IMS_PER_BATCH", 4),
    *("SOLVER.CAPTION.BASE_LR", 0.005, "MODEL.DEVICE", "cpu"),
)


def test_the_tutorial(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # starting Java would take most of the time
    (tmp_path / "detector").mkdir()
    detector, stored = get_cfg(), stored_config(str(TOY_MODEL))
    for node in "MODEL", "INPUT":
        detector[node].update({key: x for key, x in stored[node].items() if key in detector[node]})
    detector.MODEL.META_ARCHITECTURE, detector.MODEL.WEIGHTS = "GeneralizedRCNN", ""
    (tmp_path / "detector/config.yaml").write_text(detector.dump())
    state = read_stored(str(TOY_MODEL))["model"]
    state = {key: x for key, x in state.items() if not key.startswith("caption")}
    torch.save({"model": state}, "detector/model_final.pth")
    for part, prefix in ("train", ""), ("val", "test_"):
        shutil.copy(scenes / f"captions_{part}.json", f"{prefix}captions.json")
        shutil.copy(scenes / f"instances_{part}.json", f"{prefix}boxes.json")
        (tmp_path / f"{prefix}photos").mkdir()
        for path in scenes.glob(f"images/{part}_*"):
            shutil.copy(path, f"{prefix}photos")

    page = (ROOT / "docs/tutorial.md").read_text()
    (tmp_path / "captions.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines():
        _, *arguments = shlex.split(line)
        cli(*arguments, *(SHORTER if arguments[0] == "train" else ()))

    scores = read_json("scores.json")
    assert scores["images"] == len(list(tmp_path.glob("drawn/*"))) == 7
    assert scores["caption"]["BLEU-1"] > 20 and "CHAIRs" in scores["hallucination"]
