"""A run's OUTPUT_DIR: one run at a time writes there, and it destroys nothing that it finds."""

import contextlib
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..utils.files import identity, locked, remove_partial, strings_in, write_whole
from ..utils.stored import read_stored, weights_file

logger = logging.getLogger(__name__)

CONFIG = "config.yaml"
BEST_RESULTS = "inference_best"
# A file is a run's if something else that the run made lies beside it.
_FILES = {
    CONFIG: ("log.txt", "metrics.json", "model_*.pth"),
    "metrics.json": ("events.out.tfevents*", "model_*.pth"),
    "table.json": ("rows",),
}
_RESULTS = "inference", BEST_RESULTS, "rows"


@contextlib.contextmanager
def hold_folder(cfg: CfgNode, *, fresh: bool, training: bool = True) -> Iterator[None]:
    """Check OUTPUT_DIR, and lock it. All processes of a run enter this, and it may be nested.

    Args:
        fresh: the run starts at step 0, so the folder's checkpoints will be moved away.
        training: False for an evaluation, which writes only its results.
    """
    with contextlib.ExitStack() as stack:
        refusal = None
        try:
            if comm.is_main_process() and cfg.OUTPUT_DIR:
                folder = cfg.OUTPUT_DIR
                stack.enter_context(locked(os.path.join(folder, ".detcap.lock"), folder))
                check_folder(folder, _inputs(cfg), fresh=fresh, training=training)
        except (OSError, ValueError) as error:
            refusal = error
        if refusal := comm.all_gather(refusal)[0]:  # so that no process waits for one that left
            raise refusal
        yield


def check_folder(
    folder: str, inputs: Sequence[str], *, fresh: bool, training: bool = True, option: str = ""
) -> None:
    """Raise if a run in `folder` would replace or move an input, or a file that is not a run's.

    Args:
        inputs: strings that may name files which the run reads.
        fresh, training: as in `hold_folder`.
        option: the option that named the folder, if not OUTPUT_DIR.
    """
    option, root = option or "OUTPUT_DIR", Path(folder)
    read = {identity(path) for path in inputs if os.path.isfile(path)}
    for path in filter(Path.exists, (root / x for x in (_FILES if training else ["table.json"]))):
        if identity(path) in read:
            raise ValueError(f"{option} would write {path}, which is the input; name a new folder")
        # A trainer opens metrics.json before it writes anything.
        if path.stat().st_size and not any(any(root.glob(x)) for x in _FILES[path.name]):
            raise FileExistsError(
                f"{option} {folder} holds {path.name} of no run; name a folder for this run alone"
            )
    for path in _checkpoints(root):
        stored = _stored(path)
        if stored and not any("caption" in key for key in stored["model"]):
            raise FileExistsError(
                f"{option} {folder} holds {path.name}, a model without caption heads; name a "
                "folder for this run alone"
            )
    results = [path for name in _RESULTS for path in (root / name).rglob("*")]
    for path in [*_checkpoints(root), *results] if fresh and training else ():
        if identity(path) in read:
            raise ValueError(
                f"{option} {folder} holds the input {path}, and a new run would take its place; "
                "name another folder, or pass --resume to continue the run that is there"
            )
    for path in filter(Path.is_dir, [root, *results]):
        remove_partial(path)


def has_checkpoint(folder: str) -> bool:
    """Whether --resume would find a run to continue."""
    return os.path.exists(os.path.join(folder, "last_checkpoint"))


def move_aside(cfg: CfgNode) -> None:
    """Move the run that OUTPUT_DIR holds, if any, to `previous_N`, with its config."""
    folder = Path(cfg.OUTPUT_DIR)
    if not (earlier := _checkpoints(folder)):
        return
    aside = _unused(folder / f"previous_{n}" for n in itertools.count(1))
    logger.warning(
        "%s holds an earlier run, which is moved to %s. Pass --resume to continue a run.",
        *(folder, aside),
    )
    aside.mkdir()
    # Detectron2's `default_setup` may have replaced the file already, but not a checkpoint's copy.
    newest = max(earlier, key=os.path.getmtime)
    if config := _stored(newest).get("detcap", {}).get("config") or _text(folder / CONFIG):
        _write(aside / CONFIG, config)
        if config == _text(folder / CONFIG):
            (folder / CONFIG).unlink()
    for name in "last_checkpoint", *(path.name for path in earlier), *_RESULTS, "table.json":
        if (folder / name).exists():
            (folder / name).rename(aside / name)
    if (metrics := folder / "metrics.json").exists():  # its writer has it open already
        shutil.copy(metrics, aside)
        os.truncate(metrics, 0)


def remove_older(cfg: CfgNode, iteration: int, count: int) -> None:
    """Delete numbered checkpoints up to `iteration`, apart from the last `count`.

    An input stays, and so does one that was saved without such a limit.
    """
    paths = _checkpoints(Path(cfg.OUTPUT_DIR)) if cfg.OUTPUT_DIR else []
    numbered = [(int(m[1]), x) for x in paths if (m := re.fullmatch(r"model_(\d{7,})", x.stem))]
    read = {identity(path) for path in _inputs(cfg) if os.path.isfile(path)}
    for path in [x for number, x in sorted(numbered) if number <= iteration][:-count]:
        if identity(path) not in read and _stored(path).get("expendable"):
            logger.info("Removing %s; SOLVER.CHECKPOINTS_KEPT is %d", path, count)
            path.unlink()


def save_config(cfg: CfgNode) -> None:
    """Write `config.yaml`. One that differs is kept as `config_N.yaml`."""
    path, dump = Path(cfg.OUTPUT_DIR, CONFIG), cfg.dump()
    if (earlier := _text(path)) == dump:
        return
    if earlier:
        kept = _unused(path.with_name(f"config_{n}.yaml") for n in itertools.count(1))
        _write(kept, earlier)
        logger.info("The config has changed; the earlier one is kept as %s", kept)
    _write(path, dump)


def _inputs(cfg: CfgNode) -> list[str]:
    declared = [os.path.join(cfg.DATASETS.ROOT, x) for x in strings_in(cfg.DATASETS.DECLARE)]
    weights = map(weights_file, (cfg.MODEL.WEIGHTS, cfg.MODEL.CAPTION.WEIGHTS))
    return [*weights, *strings_in(cfg), *declared]


def _checkpoints(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.glob("model_*.pth")))


def _stored(path: Path) -> dict[str, Any]:
    """Empty for a damaged checkpoint, which must not stand in the way of the others."""
    with contextlib.suppress(ValueError):
        return read_stored(str(path))
    return {}


def _unused(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not path.exists())


def _text(path: Path) -> str:
    return path.read_text("utf-8", "surrogateescape") if path.is_file() else ""


def _write(path: Path, text: str) -> None:
    with write_whole(path) as file:
        file.write(text.encode(errors="surrogateescape"))
