"""Small models, inputs and commands that many tests share."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, Instances
from PIL import Image

from detcap import Captioner, CaptionRCNN, CaptionTrainer
from detcap.engine.setup import load_config
from detcap.text.vocabulary import END
from detcap.utils import hub

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
TOY_MODEL = FIXTURES / "a38ffc1" / "toy.safetensors"
SHARED = Path(os.getenv("DETCAP_TEST_DATA", ROOT.parent / "shared" / "data"))
needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="needs Java")

CLASSES = ["dog", "hot dog", "car", "bus", "elephant"]
CAPTIONS = [
    "a dog eats a hot dog near two cars",
    "an elephant and a puppy",
    "two dogs in a red car",
    "a sunny day",
]
DatasetCatalog.register("tiny", lambda: [{"captions": CAPTIONS}])
MetadataCatalog.get("tiny").set(
    thing_classes=CLASSES, thing_supercategories=["animal", "food", "vehicle", "vehicle", "animal"]
)
HEADS = "MODEL.CAPTION.HEADS"
FIXED = "MODEL.CAPTION.DETECTOR_PATH", "fixed"
STOCK = "MODEL.CAPTION.DETECTOR_PATH", "stock"
# Tracing and capturing take time for each step of a search.
SHORT = "MODEL.CAPTION.MAX_LENGTH", 4
TRANSFORMER = "MODEL.CAPTION.DECODER.NAME", "TransformerDecoder", "MODEL.CAPTION.DECODER.LAYERS", 2
# A ResNet-50 that runs in milliseconds, and stays finite from random weights.
NARROW = (
    *("MODEL.RESNETS.DEPTH", 50, "MODEL.RESNETS.WIDTH_PER_GROUP", 2, "MODEL.RESNETS.NORM", "BN"),
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", 8, "MODEL.RESNETS.RES2_OUT_CHANNELS", 8),
    *("MODEL.BACKBONE.FREEZE_AT", 0),
)
TINY = (
    *("DATASETS.DECLARE", [], "DATASETS.TRAIN", ("tiny",), "DATASETS.TEST", ()),
    *("MODEL.CAPTION.LEXICON", "", "MODEL.CAPTION.MIN_WORD_COUNT", 1),
    *("MODEL.CAPTION.MAX_LENGTH", 9, "MODEL.CAPTION.GT_TOP_UP_ITERS", 0),
    *("MODEL.CAPTION.DECODER.HIDDEN_DIM", 16, "MODEL.CAPTION.DECODER.EMBED_DIM", 8),
    *("MODEL.CAPTION.DECODER.ATTENTION_DIM", 8, "MODEL.CAPTION.REGIONS.GRID_SIZE", 2),
    *("MODEL.RESNETS.NORM", "FrozenBN", HEADS, ["NBT", "CGO", "UpDown"]),
)
SMALL = (
    *("MODEL.CAPTION.DECODER.HIDDEN_DIM", 16, "MODEL.CAPTION.MIN_WORD_COUNT", 1),
    *("SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 4, "SOLVER.WARMUP_ITERS", 2),
)


def start(cfg, resume=False):
    trainer = CaptionTrainer(cfg, resume=resume)
    trainer.resume_or_load(resume)
    return trainer


def config(name, *options):
    """A config on the CPU in fp32, whatever the machine has."""
    options = "MODEL.DEVICE", "cpu", "MODEL.CAPTION.PRECISION", "fp32", *options
    cfg = load_config(str(ROOT / "configs" / name), [_plain(x) for x in options])
    cfg.defrost()
    return cfg


def tiny_config(*options):
    return config("toy/nbt.yaml", *TINY, *options)


def tiny_model(*options, seed=0):
    """Random weights, scaled so that it detects things and its words depend on what it sees."""
    torch.manual_seed(seed)
    cfg = tiny_config(*options)
    model = CaptionRCNN(cfg)
    with torch.no_grad():
        for name, parameter in model.caption_heads.named_parameters():
            (parameter.normal_() if ".features." in name else parameter).mul_(3)  # those start at 0
        model.roi_heads.box_predictor.cls_score.weight.mul_(60)
    return model.to(cfg.MODEL.DEVICE).eval()


def with_short_left_parts(model):
    """A random CGO fills the sentence before it reaches the guide, and leaves no choice after."""
    left = model.caption_heads["CGO"].left
    (left.word_bias if hasattr(left, "word_bias") else left.words.bias).data[END] += 3
    return model


def picture(seed=0, size=(64, 96), boxes=3, **keys):
    """An input with random pixels, ground truth and captions."""
    generator = torch.Generator().manual_seed(seed)
    patches = torch.randint(256, (3, size[0] // 8 + 1, size[1] // 8 + 1), generator=generator)
    image = patches.repeat_interleave(8, 1).repeat_interleave(8, 2)[:, : size[0], : size[1]]
    item = {"image": image.byte(), "captions": CAPTIONS[seed % 2 :], "file_name": f"{seed}.jpg"}
    if boxes is not None:
        corners = random_boxes(boxes, generator=generator) * torch.tensor(size[::-1] * 2)
        labels = torch.randint(len(CLASSES), (boxes,), generator=generator)
        item["instances"] = Instances(size, gt_boxes=Boxes(corners), gt_classes=labels)
    return item | keys


def random_boxes(*shape, generator=None):
    """Within the unit square."""
    start = 0.6 * torch.rand(*shape, 2, generator=generator)
    return torch.cat([start, start + 0.1 + 0.3 * torch.rand(*shape, 2, generator=generator)], -1)


def regions_and_requests(model, inputs):
    """What the model hands to its heads."""
    head, seen = next(iter(model.caption_heads.values())), []
    search = head.search
    with mock.patch.object(head, "search", lambda *args: seen.append(args) or search(*args)):
        model(inputs)
    return seen[0][:2]


def captions_of(output, head):
    return [caption for caption in output["captions"] if caption.head == head]


def assert_same_captions(first, second, tolerance=2e-3):
    assert [c.text for c in first] == [c.text for c in second]
    for a, b in zip(first, second, strict=True):
        assert a.score == pytest.approx(b.score, abs=tolerance)
        assert [g.span for g in a.groundings] == [g.span for g in b.groundings]
        for x, y in zip(a.groundings, b.groundings, strict=True):
            assert x.box == pytest.approx(y.box, abs=1e-2)


def train_net(name, *arguments):
    script = ROOT / "tools" / "train_net.py"
    return [sys.executable, script, "--config-file", ROOT / "configs" / name, *map(str, arguments)]


def run(command, succeeds=True, cwd=ROOT, **env):
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-4000:]
    return done.stdout


def photo(seed=0, size=(64, 96)):
    return Image.fromarray(picture(seed, size)["image"].permute(1, 2, 0).numpy())


def read_json(path):
    return json.loads(Path(path).read_text())


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def hub_file(repo):
    try:
        return str(Path(hub.download(hub.PREFIX + repo), hub.WEIGHTS))
    except OSError as error:
        pytest.skip(f"needs {repo} from the Hugging Face hub: {error}")


def shipped_with(commit, name, folder):
    """The captioner of weights that an earlier release shipped."""
    command = "git", "show", f"{commit}:detcap/starter/{name}.safetensors"
    shown = shutil.which("git") and subprocess.run(command, cwd=ROOT, capture_output=True)
    if not shown or shown.returncode:
        pytest.skip(f"needs git, and commit {commit} in the history")
    hub_file("facebook/detr-resnet-50")
    (path := folder / "model.safetensors").write_bytes(shown.stdout)
    return Captioner.from_pretrained(path, "cpu", precision="fp32")


def _plain(value):
    return str(value) if isinstance(value, Path) else value
