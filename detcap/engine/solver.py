"""One optimiser and schedule over the detector's and the heads' different ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..config import one_of
from ..modeling.base import CaptionModel
from ..modeling.heads import CAPTION_HEADS_REGISTRY


class JointOptimizer(Optimizer):
    """Steps several fused optimisers as one. A group's "clip_norm" bounds its gradients first.

    Schedulers and checkpoints see plain learning rates, and the kernels a copy on the device.
    """

    def __init__(self, optimizers: dict[str, Optimizer]) -> None:
        self.optimizers = optimizers
        super().__init__(self._groups(), {})
        self._rates = torch.zeros(
            len(self.param_groups), device=self._groups()[0]["params"][0].device
        )

    def upload_rates(self) -> None:
        self._rates.copy_(torch.tensor([group["lr"] for group in self.param_groups]))

    def step(self, closure: Any = None, *, skip: Tensor | None = None) -> Any:
        """With `skip`, a 0 or 1 on the device, this can be captured; call `upload_rates` first."""
        if closure is not None:
            raise ValueError("JointOptimizer takes no closure")
        if skip is None:
            self.upload_rates()
        capturing = self._rates.is_cuda and torch.cuda.is_current_stream_capturing()
        plain = [group["lr"] for group in self.param_groups]
        try:
            for group, rate in zip(self.param_groups, self._rates, strict=True):
                group.update(lr=rate, capturable=capturing)
                if group.get("clip_norm"):
                    nn.utils.clip_grad_norm_(group["params"], group["clip_norm"], foreach=True)
            for optimizer in filter(_has_gradients, self.optimizers.values()):
                _start_momentum(optimizer)
                vars(optimizer)["found_inf"] = skip  # what GradScaler hands to fused kernels
                optimizer.step()
        finally:
            for group, before in zip(self.param_groups, plain, strict=True):
                group.update(lr=before, capturable=False)

    def state_dict(self) -> dict[str, Any]:
        return {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if set(state_dict) != set(self.optimizers):
            raise ValueError("cannot resume: MODEL.CAPTION.FREEZE_DETECTOR differs from the run's")
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state_dict[name])
        self.param_groups = self._groups()  # loading replaces them

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]


def _has_gradients(optimizer: Optimizer) -> bool:
    """False for the optimiser of a detector that was frozen in the middle of a run."""
    return any(x.grad is not None for group in optimizer.param_groups for x in group["params"])


def _start_momentum(optimizer: Optimizer) -> None:
    """SGD would leave its buffers undefined if its first step were skipped."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("momentum") else ():
            if parameter not in optimizer.state:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def scale_schedule(cfg: CfgNode, scale: float) -> None:
    """Fit detcap's keys to a batch `scale` times as large, by Detectron2's linear rule."""
    for options in cfg.SOLVER.CAPTION, *_parts(cfg).values():
        if "BASE_LR" in options:
            options["BASE_LR"] = float(options["BASE_LR"]) * scale
        for key in "DECAY_PERIOD", "STOP_ITER":
            if options.get(key):
                options[key] = max(1, round(options[key] / scale))
    cfg.MODEL.CAPTION.GT_TOP_UP_ITERS = round(cfg.MODEL.CAPTION.GT_TOP_UP_ITERS / scale)
    cfg.SOLVER.DETECTOR_STOP_ITER = math.ceil(cfg.SOLVER.DETECTOR_STOP_ITER / scale)
    cfg.SOLVER.LAYOUTS_PER_BATCH = round(cfg.SOLVER.LAYOUTS_PER_BATCH * scale)


def freeze_stopped_heads(cfg: CfgNode, model: CaptionModel) -> None:
    """A head whose STOP_ITER is 0 need not be run in training."""
    for name, part in _parts(cfg).items():
        if name in model.caption_heads and part.get("STOP_ITER") == 0:
            model.caption_heads[name].requires_grad_(False)


def build_optimizer(cfg: CfgNode, model: CaptionModel) -> JointOptimizer:
    """The detector's optimiser, unless it is frozen, joined with AdamW for the heads."""
    optimizers: dict[str, Optimizer] = {}
    detector = nn.ModuleList(
        m for m in model.children() if m not in (model.branch, model.caption_heads)
    )
    if own := list(model.parameters(recurse=False)):  # a subclass's, which are in no child
        detector.append(nn.ParameterList(own))
    if any(parameter.requires_grad for parameter in detector.parameters()):
        optimizers["detector"] = _detector_optimizer(cfg, detector)

    parts, options = _parts(cfg), cfg.SOLVER.CAPTION
    members: dict[str, list[nn.Parameter]] = {}
    for name, parameter in model.caption_heads.named_parameters():
        owners = [part for part in parts if name.startswith(f"{part}.")]
        members.setdefault(max(owners, key=len, default=name.split(".")[0]), []).append(parameter)
    for part in parts:
        head = part.split(".")[0]
        if head in model.caption_heads and not any(f"{m}.".startswith(f"{part}.") for m in members):
            raise ValueError(f"SOLVER.CAPTION.PARTS: the {head} head has no part {part!r}")
    groups = [
        {
            "params": parameters,
            "part": part,
            "lr": float(parts.get(part, {}).get("BASE_LR", options.BASE_LR)),
            "clip_norm": options.CLIP_NORM,
        }
        for part, parameters in members.items()
    ]
    optimizers["heads"] = torch.optim.AdamW(groups, weight_decay=options.WEIGHT_DECAY, fused=True)
    return JointOptimizer(optimizers)


def build_lr_scheduler(cfg: CfgNode, optimizer: Optimizer) -> LambdaLR:
    """Detectron2's schedule for the detector, and for each head or part its own."""
    # Detectron2's schedule, read off a stand-in optimiser whose rate is one.
    stock = solver.build_lr_scheduler(cfg, torch.optim.SGD([torch.zeros(())], lr=1.0))
    parts = _parts(cfg)

    @functools.lru_cache(maxsize=1)
    def detector(iteration: int) -> float:
        stock.last_epoch = iteration
        return float(stock.get_lr()[0])

    def schedule(part: str | None) -> Callable[[int], float]:
        options = {**cfg.SOLVER.CAPTION, "STOP_ITER": math.inf, **parts.get(part or "", {})}

        def factor(iteration: int) -> float:
            if iteration >= options["STOP_ITER"]:
                return 0.0
            if part is None or not options["DECAY_PERIOD"]:
                return detector(iteration)
            warmup = min(1, (iteration + 1) / max(cfg.SOLVER.WARMUP_ITERS, 1))
            return warmup * options["GAMMA"] ** (iteration // options["DECAY_PERIOD"])

        return factor

    return LambdaLR(optimizer, [schedule(group.get("part")) for group in optimizer.param_groups])


def _detector_optimizer(cfg: CfgNode, detector: nn.Module) -> Optimizer:
    kind = one_of("SOLVER.DETECTOR_OPTIMIZER", cfg.SOLVER.DETECTOR_OPTIMIZER, ["SGD", "AdamW"])
    groups = solver.get_default_optimizer_params(
        detector,
        base_lr=cfg.SOLVER.BASE_LR,
        weight_decay_norm=cfg.SOLVER.WEIGHT_DECAY_NORM,
        bias_lr_factor=cfg.SOLVER.BIAS_LR_FACTOR,
        weight_decay_bias=cfg.SOLVER.WEIGHT_DECAY_BIAS,
    )
    options = {"lr": cfg.SOLVER.BASE_LR, "weight_decay": cfg.SOLVER.WEIGHT_DECAY, "fused": True}
    if kind == "SGD":
        options |= {"momentum": cfg.SOLVER.MOMENTUM, "nesterov": cfg.SOLVER.NESTEROV}
    clipping = solver.build.maybe_add_gradient_clipping(cfg, getattr(torch.optim, kind))
    return clipping(groups, **options)


def _parts(cfg: CfgNode) -> dict[str, dict[str, Any]]:
    keys = {"NAME", "BASE_LR", "DECAY_PERIOD", "GAMMA", "STOP_ITER"}
    for entry in cfg.SOLVER.CAPTION.PARTS:
        if not isinstance(entry, dict) or not {"NAME"} <= set(entry) <= keys:
            raise ValueError(
                f"SOLVER.CAPTION.PARTS: {entry!r} needs NAME, and may have {sorted(keys)}"
            )
        if entry["NAME"].split(".")[0] not in CAPTION_HEADS_REGISTRY:
            raise ValueError(
                f"SOLVER.CAPTION.PARTS: {entry['NAME']!r} must start with a head's name"
            )
    return {entry["NAME"]: entry for entry in cfg.SOLVER.CAPTION.PARTS}
