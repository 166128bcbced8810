#!/usr/bin/env python
"""Train or evaluate a detector with caption heads. Takes Detectron2's usual arguments."""

import argparse
from typing import Any

from detectron2.engine import default_argument_parser
from detectron2.evaluation import verify_results
from detectron2.utils import comm

from detcap import CaptionTrainer
from detcap.engine.launch import launch
from detcap.engine.setup import setup


def main(args: argparse.Namespace) -> Any:
    cfg = setup(args)
    if args.eval_only:
        model = CaptionTrainer.load_trained(cfg, resume=args.resume)
        CaptionTrainer.check_evaluation(cfg, model)
        results = CaptionTrainer.test(cfg, model)
        if comm.is_main_process():
            verify_results(cfg, results)
        return results

    trainer = CaptionTrainer(cfg, resume=args.resume)
    trainer.resume_or_load(resume=args.resume)
    return trainer.train()


if __name__ == "__main__":
    launch(main, default_argument_parser().parse_args())
