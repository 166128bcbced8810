"""The training step, eager and as a graph."""

import copy
import itertools

import pytest
import torch
from detectron2 import solver as stock_solver
from detectron2.utils.events import EventStorage
from torch import nn

from detcap import CaptionRCNN
from detcap.engine import solver
from detcap.engine.loop import TrainingLoop, usual_sizes
from detcap.engine.step import TrainingStep
from detcap.layers import matching
from detcap.modeling.heads import UpDown
from detcap.runtime.graphs import GraphCache, to_device
from tests.helpers import (
    FIXED,
    HEADS,
    SHORT,
    STOCK,
    assert_same_captions,
    picture,
    tiny_config,
    tiny_model,
)

SGD = "SOLVER.DETECTOR_OPTIMIZER", "SGD", "SOLVER.WARMUP_ITERS", 3, "SOLVER.BASE_LR", 0.002
EAGER = *FIXED, "MODEL.CAPTION.CUDA_GRAPH", False
BATCHES = [
    [picture(i, size), picture(i + 9, size, boxes=i)]
    for i, size in enumerate([(64, 96), (96, 64)] * 2)
]


@pytest.fixture(autouse=True)
def storage():
    with EventStorage() as storage:
        yield storage


@pytest.fixture
def no_chance(monkeypatch):
    """Capturing draws random numbers, so only a run without them can equal an eager one."""
    monkeypatch.setattr(matching, "sampling_keys", lambda x: torch.ones_like(x).cumsum(1).float())
    return HEADS, ["NBT", "UpDown"]


class Run:
    def __init__(self, *options, batches=BATCHES, passes=1, kind=CaptionRCNN):
        options = *SHORT, *options
        cfg, self.model = tiny_config(*options), tiny_model(*options).train()
        self.model.__class__ = kind
        if kind is WithLayer:
            self.model.layer = nn.Linear(1, 1).to(self.model.device)
        self.optimizer = solver.build_optimizer(cfg, self.model)
        self.scheduler = solver.build_lr_scheduler(cfg, self.optimizer)
        self.step = TrainingStep(self.model, self.optimizer, passes)
        self.loop = TrainingLoop(self.step, itertools.cycle(batches), max_skipped=3)

    def train(self, steps):
        for _ in range(steps):
            self.loop.run_step()
            self.scheduler.step()
            self.loop.iter += 1
        return self

    def state(self):
        weights = {k: v for k, v in self.model.state_dict().items() if k != "caption_steps"}
        return copy.deepcopy(
            (weights, [o.state_dict()["state"] for o in self.optimizer.optimizers.values()])
        )


def distance(first, second):
    """The largest mean difference in a tensor of their weights.

    Not the largest of all: Adam turns rounding noise in a near-zero gradient into whole steps.
    """
    pairs = zip(*(run.state()[0].values() for run in (first, second)), strict=True)
    return torch.stack([(a.float() - b.float()).abs().mean() for a, b in pairs]).max()


def assert_same_weights(first, second):
    assert distance(first, second) < 1e-4


@pytest.mark.parametrize(
    "options, passes, graphs",
    [
        ((), 1, 2),
        (("MODEL.RESNETS.NORM", "BN", "SOLVER.CLIP_GRADIENTS.ENABLED", True), 2, 3),
        (("MODEL.CAPTION.FREEZE_DETECTOR", True), 1, 2),
    ],
)
def test_graphs_train_as_eager_code_does(graph_device, no_chance, options, passes, graphs):
    options = *graph_device, *no_chance, *SGD, *options
    graphed, eager = (Run(*options, *extra, passes=passes).train(4) for extra in ((), EAGER))
    assert (len(graphed.step.graphs), len(eager.step.graphs)) == (graphs, 0)
    assert_same_weights(graphed, eager)
    assert distance(graphed, Run(*options)) > 1e-3


@pytest.mark.parametrize("passes", [1, 2])
def test_the_step_equals_detectron2s_optimiser_and_plain_adam(no_chance, passes):
    options = *no_chance, *SGD, *FIXED
    ours, plain, cfg = Run(*options, passes=passes).train(3), Run(*options), tiny_config(*options)
    model = plain.model
    detector = nn.ModuleList([model.backbone, model.proposal_generator, model.roi_heads])
    heads = torch.optim.Adam(model.caption_heads.parameters(), cfg.SOLVER.CAPTION.BASE_LR)
    optimizers = stock_solver.build_optimizer(cfg, detector), heads
    schedulers = [stock_solver.build_lr_scheduler(cfg, optimizer) for optimizer in optimizers]
    for batch in BATCHES[:3]:
        model.zero_grad()
        for part in [batch] if passes == 1 else [batch[:1], batch[1:]]:
            (sum(model(part).values()) / passes).backward()
        for head in model.caption_heads.values():
            nn.utils.clip_grad_norm_(head.parameters(), cfg.SOLVER.CAPTION.CLIP_NORM)
        for part in *optimizers, *schedulers:
            part.step()
    assert_same_weights(ours, plain)


def test_accumulation_equals_one_larger_batch():
    """The two images differ, but have as many words, so that the mean of means is the mean."""
    options, batch = (
        (HEADS, ["UpDown"], "MODEL.CAPTION.FREEZE_DETECTOR", True),
        [picture(0), picture(2)],
    )
    whole, split = (Run(*options, batches=[batch], passes=n).train(3) for n in (1, 2))
    assert_same_weights(whole, split)
    assert all(distance(split, Run(*options, batches=[[x]]).train(3)) > 2e-4 for x in batch)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_rates_dropout_and_samples_change_across_replays(graph_device, precision):
    run = Run(
        *graph_device, "MODEL.CAPTION.DECODER.DROPOUT", 0.5, "MODEL.CAPTION.PRECISION", precision
    )
    batch = to_device(run.model.make_batch(BATCHES[2], use_fixed=True), run.model.device)

    def step(rate):
        for group in run.optimizer.param_groups:
            group["lr"] = rate
        before = run.state()[0]
        losses, _ = run.step.read(run.step([batch], 0)[0].tolist())
        return losses, any(not torch.equal(before[k], v) for k, v in run.state()[0].items())

    (first, moved), (second, moved_again), (_, moved_at_last) = step(0.0), step(0.0), step(0.01)
    assert (moved, moved_again, moved_at_last) == (False, False, True)
    assert all(first[key] != second[key] for key in ("loss_rpn_cls", "loss_updown_words"))
    assert len(run.step.graphs) == 1


@pytest.mark.parametrize("extra", [(), ("MODEL.CAPTION.DETECTOR_PATH", "stock")])
def test_non_finite_steps_are_skipped_and_then_end_the_run(graph_device, extra, caplog):
    good = [picture(0, image=picture()["image"].float())]
    bad = [picture(0, image=torch.full((3, 64, 96), torch.nan))]
    options = *graph_device, *SGD, "MODEL.RESNETS.NORM", "BN", *extra
    run = Run(*options, batches=[bad, good, bad, bad, bad]).train(2)
    after_good = run.state()
    assert all(x.isfinite().all() for x in after_good[0].values())
    with pytest.raises(FloatingPointError, match="3 steps in a row"):
        run.train(3)
    torch.testing.assert_close(run.state(), after_good, atol=0, rtol=0)
    assert run.loop.skipped == caplog.text.count("Skipped iteration") == 4


def test_losses_are_read_when_logged(storage):
    run = Run(HEADS, ["UpDown"], "MODEL.CAPTION.FREEZE_DETECTOR", True)
    for storage.iter in range(20):
        assert "total_loss" not in storage.histories()
        run.train(1)
    assert [i for _, i in storage.history("loss_updown_words").values()] == list(range(20))


def test_evaluation_between_steps_uses_the_current_weights(graph_device):
    run = Run(*graph_device, *SGD)
    for _ in range(2):
        run.model.train()
        run.train(2)
        fresh = tiny_model(*SHORT, *graph_device, *EAGER, seed=1)
        fresh.load_state_dict(run.model.state_dict())
        ours, theirs = (model.eval()([picture()])[0] for model in (run.model, fresh))
        assert_same_captions(ours["captions"], theirs["captions"])
        torch.testing.assert_close(ours["instances"].scores, theirs["instances"].scores)


@pytest.mark.parametrize("extra", [(), EAGER])
def test_the_largest_shape_is_tried_without_training(graph_device, extra):
    run, shapes = Run(*graph_device, "MODEL.RESNETS.NORM", "BN", *extra), set()
    run.model.backbone.bottom_up.register_forward_hook(lambda _, x, __: shapes.add(x[0].shape))
    before = run.state()[0]
    run.loop.start((100, 150))
    assert shapes == {(2, 3, 128, 160)}
    torch.testing.assert_close(run.state()[0], before, atol=0, rtol=0)


def test_too_little_memory_names_the_way_out(monkeypatch):
    def fail(batch):
        raise torch.OutOfMemoryError

    run = Run()
    monkeypatch.setattr(run.model, "run_detector", fail)
    with pytest.raises(torch.OutOfMemoryError, match=r"128x160.*ACCUMULATION_STEPS"):
        run.loop.start((100, 150))


def test_a_head_that_cannot_be_captured_trains_eagerly(
    graph_device, no_chance, monkeypatch, caplog
):
    forward = UpDown.forward
    monkeypatch.setattr(
        UpDown, "forward", lambda self, r, t: (r.scores[r.mask], forward(self, r, t))[1]
    )
    runs = [Run(*graph_device, *no_chance, *SGD, *extra).train(2) for extra in ((), EAGER)]
    assert_same_weights(*runs)
    assert len(runs[0].step.graphs) == 0 and "test_step.py" in caplog.text


def test_parts_follow_and_end_their_own_schedules():
    parts = [
        {"NAME": "CGO.left", "BASE_LR": 0.01, "DECAY_PERIOD": 2, "GAMMA": 0.1},
        {"NAME": "CGO.right", "STOP_ITER": 1},
    ]
    run = Run(HEADS, ["CGO"], "SOLVER.CAPTION.PARTS", parts, "SOLVER.WARMUP_ITERS", 0).train(1)
    before = run.state()[0]
    after = run.train(1).state()[0]
    moved = {k.split(".")[2] for k in after if "CGO" in k and not torch.equal(before[k], after[k])}
    assert moved == {"left", "classifier"}
    rates = {group.get("part"): group["lr"] for group in run.optimizer.param_groups}
    assert (rates["CGO.left"], rates["CGO.right"]) == (pytest.approx(0.001), 0)
    with pytest.raises(ValueError, match=r"no part 'CGO\.middle'"):
        Run("SOLVER.CAPTION.PARTS", [{"NAME": "CGO.middle"}])


@pytest.mark.gpu
def test_one_graph_launch_per_step():
    run = Run("MODEL.DEVICE", "cuda", "MODEL.CAPTION.PRECISION", "auto", *SGD).train(2)
    with torch.profiler.profile() as profile:
        run.train(1)
    names = [event.name for event in profile.events()]
    assert sum("cudaGraphLaunch" in name for name in names) == 1
    assert not any("convolution" in name or "_fused_" in name for name in names if "aten::" in name)


@pytest.mark.parametrize("passes", [1, 2])
def test_on_the_stock_path_the_heads_are_one_graph(graph_device, no_chance, passes, monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda n, **options: torch.arange(n, **options))
    options = *graph_device, *no_chance, *SGD, *STOCK
    graphed, eager = (
        Run(*options, "MODEL.CAPTION.CUDA_GRAPH", on, passes=passes).train(4)
        for on in (True, False)
    )
    assert (len(graphed.step.graphs), len(eager.step.graphs)) == (1, 0)
    assert_same_weights(graphed, eager)
    without = Run(
        *options,
        *("MODEL.CAPTION.GRAD_SCALE", 0.0, "MODEL.CAPTION.CUDA_GRAPH", False),
        passes=passes,
    ).train(4)
    ours, same, other = (
        x.model.backbone.bottom_up.stem.conv1.weight for x in (graphed, eager, without)
    )
    # So the captions' gradients did reach the backbone.
    assert (ours - other).abs().max() > 20 * (ours - same).abs().max() + 1e-6


def pull(model):
    """A loss that draws one weight to 5."""
    return {"loss_own": (model.caption_heads["UpDown"].decoder.words.bias[0] - 5) ** 2}


class OwnForward(CaptionRCNN):
    def forward(self, batched_inputs):
        assert "captions" in batched_inputs[0]
        return super().forward(batched_inputs) | pull(self)


class OwnLosses(CaptionRCNN):
    def losses(self, batch):
        return super().losses(batch) | pull(self)


@pytest.mark.parametrize(
    "kind, path, graphs", [(OwnForward, (), 0), (OwnLosses, (), 2), (OwnLosses, STOCK, 0)]
)
def test_a_subclasss_own_loss_is_trained(graph_device, storage, kind, path, graphs):
    run = Run(*graph_device, *path, HEADS, ["UpDown"], kind=kind)
    plain = Run(*graph_device, *path, HEADS, ["UpDown"]).train(2)
    before = pull(run.model)["loss_own"].item()
    run.train(2).loop.read_losses()
    assert storage.history("loss_own").values()[0][0] == pytest.approx(before)
    assert pull(run.model)["loss_own"] < min(before, pull(plain.model)["loss_own"])
    assert len(run.step.graphs) == graphs


@pytest.mark.parametrize("passes", [1, 2])
def test_statistics_are_those_of_the_step(graph_device, no_chance, storage, passes):
    options = *no_chance, "MODEL.CAPTION.SOURCE", "ground_truth", "MODEL.CAPTION.MAX_LENGTH", 9
    options += "MODEL.CAPTION.FREEZE_DETECTOR", True, "MODEL.CAPTION.REGIONS.NMS_THRESH", 1.0
    batch = [
        picture(i, boxes=count, captions=["a dog near a bus"]) for i, count in enumerate([1, 4])
    ]
    batch[0]["instances"].gt_classes[:] = 0
    batch[1]["instances"].gt_classes[:] = torch.tensor([0, 2, 2, 3])
    run, plain = (Run(*graph_device, *options, batches=[batch], passes=passes) for _ in range(2))
    run.train(1).loop.read_losses()
    for part in [batch] if passes == 1 else [batch[:1], batch[1:]]:
        (sum(plain.model(part).values()) / passes).backward()
    norm = nn.utils.get_total_norm([x.grad for x in plain.model.parameters() if x.requires_grad])
    logged = {name: value for name, (value, _) in storage.latest().items()}
    assert logged["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    assert (logged["regions_per_image"], logged["slots_with_region"]) == (2.5, 0.75)
    losses = [value for name, value in logged.items() if name.startswith("loss_")]
    assert logged["total_loss"] == pytest.approx(sum(losses)) and run.loop.last_inputs == batch


@pytest.mark.parametrize("source, warnings", [("ground_truth", 1), ("none", 0)])
def test_a_run_in_which_no_slot_finds_a_region_warns_once(source, warnings, caplog):
    options = "MODEL.CAPTION.SOURCE", source, "MODEL.CAPTION.FREEZE_DETECTOR", True
    run = Run(HEADS, ["NBT"], *options, batches=[[picture(boxes=0)]])
    for _ in range(2):
        run.train(1).loop.read_losses()
    assert caplog.text.count("No object name found a region") == warnings


class WithLayer(CaptionRCNN):
    def losses(self, batch):
        return super().losses(batch) | {"loss_layer": self.layer(self.pixel_std[0]).square().sum()}


@pytest.mark.parametrize(
    "clipping, kind", [("value", CaptionRCNN), ("value", WithLayer), ("norm", WithLayer)]
)
def test_the_detector_is_frozen_in_the_middle_of_a_run(graph_device, no_chance, clipping, kind):
    clip = "SOLVER.CLIP_GRADIENTS.ENABLED", True, "SOLVER.CLIP_GRADIENTS.CLIP_TYPE", clipping
    options = *graph_device, *no_chance, *SGD, *clip
    run, eager = (Run(*options, *extra, kind=kind).train(2) for extra in ((), EAGER))
    weights, (momenta, _) = run.state()
    for each in run, eager:
        each.loop.freeze_detector()
        each.train(2)
    after, (later, _) = run.state()
    moved = {key.split(".")[0] for key in weights if not torch.equal(weights[key], after[key])}
    own = ["layer"] if kind is WithLayer else []
    assert moved == {"caption_heads", *own}
    changed = [
        i for i in later if not torch.equal(*(x[i]["momentum_buffer"] for x in (later, momenta)))
    ]
    assert later.keys() == momenta.keys() and len(changed) == 2 * len(own)
    assert run.loop.step.graphs.replays == 2 and "loss_cls" not in run.loop.step.loss_names
    assert_same_weights(run, eager)


@pytest.mark.parametrize("options", [(), ("MODEL.CAPTION.SELF_CRITICAL.HEADS", ["NBT"])])
def test_validation_losses_leave_no_trace(options):
    options += "MODEL.RESNETS.NORM", "BN", "MODEL.CAPTION.DECODER.DROPOUT", 0.5
    model = tiny_model(*SHORT, *options, "MODEL.CAPTION.GT_TOP_UP_ITERS", 10).train()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    losses = model.validation_losses(BATCHES[2])
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, atol=0, rtol=0)
    assert all(module.training for module in model.modules())
    assert {"loss_nbt_template", "loss_cgo_left"} <= set(losses) and "loss_cls" not in losses
    torch.manual_seed(1)
    assert model.validation_losses(BATCHES[2]) == losses


def test_validation_losses_are_the_training_losses_without_dropout():
    options = "MODEL.CAPTION.FREEZE_DETECTOR", True, "MODEL.CAPTION.DECODER.DROPOUT", 0.0
    model = tiny_model(*SHORT, HEADS, ["NBT"], *options).train()
    torch.testing.assert_close(model.validation_losses(BATCHES[2]), model(BATCHES[2]))


def test_the_usual_shapes_are_captured_at_the_start_largest_first(graph_device, caplog):
    caplog.set_level("INFO")
    run = Run(*graph_device, HEADS, ["UpDown"], "MODEL.CAPTION.FREEZE_DETECTOR", True)
    before = run.state()[0]
    run.loop.start((100, 150), [(60, 90), (96, 64), (64, 96), (90, 120)])
    torch.testing.assert_close(run.state()[0], before, atol=0, rtol=0)
    shapes = [x.args[1][2:] for x in caplog.records if x.msg.startswith("Captured")]
    assert shapes == [(128, 160), (96, 128), (96, 64), (64, 96)]
    assert len(run.train(2).step.graphs) == 4


def test_usual_sizes_follow_the_config():
    options = "INPUT.MIN_SIZE_TRAIN", (60, 90), "INPUT.MAX_SIZE_TRAIN", 150, "SOLVER.MAX_ITER", 200
    photos = [(300, 400), (400, 200)]
    cfg = tiny_config(*options, "SOLVER.IMS_PER_BATCH", 2, "DATALOADER.ASPECT_RATIO_GROUPING", True)
    assert set(usual_sizes(cfg, photos)) == {(60, 80), (90, 120), (120, 60), (150, 75)}
    cfg.DATALOADER.ASPECT_RATIO_GROUPING = False
    assert (150, 120) in usual_sizes(cfg, photos) and usual_sizes(cfg, []) == []


def test_a_shape_too_large_for_a_graph_gets_the_memory_of_the_others(
    graph_device, no_chance, monkeypatch
):
    batches = [[picture(0)], [picture(1, (128, 160))]]
    options = *graph_device, *no_chance, *SGD
    run, eager = (Run(*options, *extra, batches=batches) for extra in ((), EAGER))
    features, record, recording = run.model.features, GraphCache._record, []

    def hungry(images, sizes):
        if images.shape[2] == 128 and (recording or len(run.step.graphs)):
            raise torch.OutOfMemoryError
        return features(images, sizes)

    def noting(self, call, device):
        recording.append(1)
        try:
            return record(self, call, device)
        finally:
            recording.clear()

    monkeypatch.setattr(run.model, "features", hungry)
    monkeypatch.setattr(GraphCache, "_record", noting)
    run.loop.start((128, 160))
    assert_same_weights(run.train(3), eager.train(3))
    assert run.step.graphs.replays == 2


@pytest.mark.parametrize("path", [FIXED, STOCK])
def test_evaluation_frees_the_training_graphs_when_it_must(graph_device, monkeypatch, path):
    run = Run(*graph_device, *path, HEADS, ["UpDown"]).train(1)
    features = run.model.features

    def hungry(images, sizes):
        if not run.model.training and len(run.step.graphs):
            raise torch.OutOfMemoryError
        return features(images, sizes)

    monkeypatch.setattr(run.model, "features", hungry)
    assert len(run.step.graphs) == 1 and run.model.eval()([picture()])[0]["captions"]
    run.model.train()
    assert len(run.train(1).step.graphs) == 1


def test_a_threshold_that_is_changed_between_steps_counts(graph_device, storage):
    run = Run(*graph_device, HEADS, ["UpDown"], batches=BATCHES[:1]).train(1)
    run.model.region_pooler.score_thresh = 1.1
    run.train(1).loop.read_losses()
    (before, _), (after, _) = storage.history("regions_per_image").values()
    assert before > 0 and after == 0
