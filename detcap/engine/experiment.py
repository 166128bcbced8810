"""What `tools/train_net.py` and `detcap train` do: train or evaluate, then fill in a table."""

import argparse
import contextlib
import logging
import os
import re
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation import verify_results
from detectron2.utils import comm

from ..config import overridden
from ..data.build import load_records
from ..evaluation.table import format_table
from ..utils.files import write_json
from .folder import CONFIG, has_checkpoint, hold_folder, save_config
from .hooks import ProgressBar
from .setup import load_config, log_file, logging_to, start_process
from .testing import FORMAT_VERSION, columns_of
from .trainer import CaptionTrainer, with_last_checkpoint

logger = logging.getLogger(__name__)


def main(args: argparse.Namespace, trainer: type[CaptionTrainer] = CaptionTrainer) -> Any:
    """Run what Detectron2's usual arguments describe."""
    cfg = load_config(args.config_file, args.opts)
    return run_experiment(cfg, resume=args.resume, eval_only=args.eval_only, trainer=trainer)


def run_experiment(
    cfg: CfgNode,
    *,
    resume: bool,
    eval_only: bool = False,
    quiet: bool = False,
    hooks: Sequence[HookBase] = (),
    trainer: type[CaptionTrainer] = CaptionTrainer,
) -> Any:
    """Train or evaluate, with OUTPUT_DIR locked from before the first line of the log.

    Args:
        resume: continue the run in OUTPUT_DIR, or evaluate its last checkpoint.
        eval_only: score MODEL.WEIGHTS, and train nothing.
        quiet: show a progress bar, and send the log to `log.txt` alone.
        hooks: more hooks for the trainer.
        trainer: its class.
    """
    rows = row_configs(cfg)
    fresh = not (resume and has_checkpoint(cfg.OUTPUT_DIR))
    with hold_folder(cfg, fresh=fresh, training=not eval_only), contextlib.ExitStack() as stack:
        if quiet:
            stack.enter_context(logging_to(log := log_file(cfg.OUTPUT_DIR)))
            stack.enter_context(contextlib.redirect_stdout(log.stream))  # pycocotools prints
        start_process(cfg, training=not eval_only, quiet=quiet)
        best = os.path.join(cfg.OUTPUT_DIR, "model_best.pth")
        if not eval_only:
            hooks = [*hooks, ProgressBar()] if quiet else hooks
            return _train(trainer, cfg, rows, resume, best, hooks)
        saved = os.path.exists(os.path.join(cfg.OUTPUT_DIR, CONFIG))
        if comm.is_main_process() and cfg.OUTPUT_DIR and not saved:
            save_config(cfg)
        if rows:
            return evaluate_rows(cfg, rows, best if resume else cfg.MODEL.WEIGHTS)
        return evaluate(cfg, resume=resume)


def _train(
    kind: type[CaptionTrainer],
    cfg: CfgNode,
    rows: dict[str, CfgNode],
    resume: bool,
    best: str,
    hooks: Sequence[HookBase],
) -> Any:
    for row in rows.values():  # their data and files too are checked before the first step
        load_records(row, row.DATASETS.TEST[0])
        CaptionTrainer.build_evaluator(row, row.DATASETS.TEST[0])
    trainer = kind(cfg, resume=resume)
    trainer.register_hooks(hooks)
    trainer.resume_or_load(resume=resume)
    results = trainer.train()
    if not rows:
        return results
    comm.synchronize()
    weights = best if os.path.exists(best) else trainer.checkpointer.get_checkpoint_file()
    del trainer
    return evaluate_rows(cfg, rows, weights)


def evaluate(cfg: CfgNode, resume: bool = False) -> dict[str, Any]:
    """Score MODEL.WEIGHTS, or with `resume` the last checkpoint, on DATASETS.TEST."""
    cfg = with_last_checkpoint(cfg) if resume else cfg
    model = CaptionTrainer.load_trained(cfg)
    CaptionTrainer.check_evaluation(cfg, model)
    results = CaptionTrainer.test(cfg, model)
    if comm.is_main_process():
        verify_results(cfg, results)
    return results


def row_configs(cfg: CfgNode) -> dict[str, CfgNode]:
    """The config of each of TEST.ROWS, by its name."""
    rows: dict[str, CfgNode] = {}
    for row in cfg.TEST.ROWS:
        if not isinstance(row, dict) or not {"NAME"} <= set(row) <= {"NAME", "SET"}:
            raise ValueError(f"TEST.ROWS: {row!r} must have NAME, and may have SET")
        name = str(row["NAME"])
        folder = os.path.join(cfg.OUTPUT_DIR, "rows", re.sub(r"[^\w.+=-]+", "_", name))
        if any(folder == other.OUTPUT_DIR for other in rows.values()):
            raise ValueError(f"TEST.ROWS has {name!r} twice; rename one")
        tests: Sequence[str] = [cfg.TEST.ROWS_DATASET] if cfg.TEST.ROWS_DATASET else []
        common = ["OUTPUT_DIR", folder, "DATASETS.TEST", tuple(tests or cfg.DATASETS.TEST[:1])]
        rows[name] = overridden(cfg, [*common, *row.get("SET", ())])
    return rows


def evaluate_rows(cfg: CfgNode, rows: dict[str, CfgNode], weights: str) -> dict[str, Any]:
    """Score the weights under each row's config, and write `table.json`."""
    table: dict[str, Any] = {}
    for name, row in rows.items():
        results = evaluate(overridden(row, ["MODEL.WEIGHTS", weights]))
        for heading, column in columns_of(results, "").items():
            # The first head has no name here, so its heading is empty or starts with its mark.
            table[name + heading if heading[:1] in ("", ",") else f"{name}: {heading}"] = column
        if comm.is_main_process():  # after each row, so that a failure costs only its own
            record = {"version": FORMAT_VERSION, "weights": weights, "rows": table}
            write_json(os.path.join(cfg.OUTPUT_DIR, "table.json"), record)
    logger.info("%s on %s:\n%s", weights, row.DATASETS.TEST[0], format_table(table))
    return table
