"""Train a stage of the shipped models. It takes the arguments of tools/train_net.py."""

import functools
from typing import Any

import simulated_features  # noqa: F401
import torch
from claims import CarefulCider
from detectron2.config import CfgNode
from detectron2.engine import default_argument_parser

from detcap import CaptionTrainer
from detcap.engine import experiment
from detcap.engine.launch import launch
from detcap.engine.solver import JointOptimizer


class Muon(torch.optim.Muon):
    """Skips a step whose gradients are not finite, as fused optimisers do."""

    found_inf: torch.Tensor | None = None

    def step(self, closure: Any = None) -> Any:
        return None if self.found_inf else super().step(closure)


class StarterTrainer(CaptionTrainer):
    """Trains the Transformers' matrices with Muon, which no CUDA graph can hold."""

    @classmethod
    def build_model(cls, cfg: CfgNode) -> Any:
        """It knows the reward "careful_cider", which has to read the training captions first."""
        model = super().build_model(cfg)
        critic = model.branch.self_critical
        if critic and cfg.MODEL.CAPTION.SELF_CRITICAL.REWARD == "careful_cider":
            critic.reward = CarefulCider(critic.references(), model.language.class_names)
        return model

    def resume_or_load(self, resume: bool = True) -> None:
        """If the weights have no CGO head, both of its decoders start as NBT's."""
        super().resume_or_load(resume)
        if "caption_heads.CGO.right.scene" not in self.checkpointer.unloaded:
            return
        heads = self.model.caption_heads
        learned = heads["NBT"].decoder.state_dict()
        for decoder in heads["CGO"].left, heads["CGO"].right:
            for key, value in decoder.state_dict().items():
                if key in learned:  # NBT's embedding has rows for its slots too
                    value.copy_(learned[key][: len(value)])
            torch.nn.init.zeros_(decoder.hint.weight)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: Any) -> JointOptimizer:
        named = model.caption_heads.named_parameters()
        matrices = {x for name, x in named if ".blocks." in name and x.ndim == 2}
        adam, groups = super().build_optimizer(cfg, model).optimizers["heads"], []
        for group in adam.param_groups:
            own = {key: group[key] for key in ("part", "lr", "weight_decay", "clip_norm")}
            groups.append(own | {"params": [x for x in group["params"] if x in matrices]})
            group["params"] = [x for x in group["params"] if x not in matrices]
        muon = Muon([x for x in groups if x["params"]], adjust_lr_fn="match_rms_adamw")
        return JointOptimizer({"heads": adam, "matrices": muon})


if __name__ == "__main__":
    main = functools.partial(experiment.main, trainer=StarterTrainer)
    launch(main, default_argument_parser().parse_args())
