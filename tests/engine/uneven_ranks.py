"""Trains with two processes, of which the second sees no objects and once a broken image."""

import torch
from detectron2.engine import default_argument_parser
from detectron2.utils import comm

from detcap import CaptionTrainer
from detcap.engine.launch import launch
from detcap.engine.setup import setup


class Uneven(CaptionTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        loader = super().build_train_loader(cfg)
        return map(spoil, loader, range(99)) if comm.get_rank() else loader


def spoil(batch, step):
    for item in batch:
        item["instances"] = item["instances"][:0]
        if step == 2:
            item["image"] = item["image"] * torch.nan
    return batch


def main(args):
    cfg = setup(args)
    trainer = Uneven(cfg)
    trainer.train()
    state = {"model": trainer.model.state_dict(), "skipped": trainer._trainer.skipped}
    torch.save(state, f"{cfg.OUTPUT_DIR}/rank{comm.get_rank()}.pth")


if __name__ == "__main__":
    launch(main, default_argument_parser().parse_args())
