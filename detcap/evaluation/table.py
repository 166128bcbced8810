"""Results as one table, with a column for each head or row of an experiment."""

from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

UNSEEN = "unseen"
"""The key under which an evaluator repeats its results for the images that no training saw."""

_BOX_METRICS = ("AP", "AP50", "AP75")


def split_task(task: str) -> tuple[str, str]:
    """ "caption_CGO" is the family "caption" of the head "CGO"; the first head's has no suffix."""
    family, _, head = task.partition("_")
    return family, head


def by_head(results: Mapping[str, Any], first: str, mark: str = "") -> dict[str, dict[str, Any]]:
    """An evaluator's results as columns for `format_table`.

    Args:
        results: scores by task. Those under "unseen" follow in columns "<head>, unseen".
        first: the name of the head whose tasks have no suffix.
        mark: is added to the headings of the other columns, such as ", leaked".
    """
    columns: dict[str, dict[str, Any]] = {}
    for part, suffix in (results, mark), (results.get(UNSEEN, {}), f", {UNSEEN}"):
        for task, values in part.items():
            family, head = split_task(task)
            if task != UNSEEN:
                columns.setdefault((head or first) + suffix, {})[family] = values
    return columns


def format_table(columns: Mapping[str, Mapping[str, Any]]) -> str:
    """A Markdown table. Counts, recalls and intervals per class are left to the JSON files."""
    rows: dict[str, dict[str, dict[str, Any]]] = {}
    for column, results in columns.items():
        for family, values in results.items():
            for metric, value in values.items() if isinstance(values, dict) else ():
                per_class = (
                    family == "recall"
                    or metric[:3] in ("TP ", "FP ", "FN ")
                    or (family == "interval" and metric.count(" ") > 1)
                )
                if not per_class and (not metric.startswith("AP") or metric in _BOX_METRICS):
                    rows.setdefault(family, {}).setdefault(metric, {})[column] = value
    cells = [
        [family, metric, *(_cell(metric, values.get(column)) for column in columns)]
        for family, metrics in rows.items()
        for metric, values in metrics.items()
    ]
    align = ["left", "left", *["right"] * len(columns)] if cells else None
    return tabulate(cells, ["", "", *columns], "pipe", disable_numparse=True, colalign=align)


def _cell(metric: str, value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    small = any(word in metric for word in ("Avg.", "Uniq", "per caption"))
    return f"{value:.{3 if metric == 'p' else 2 if small else 1}f}"
