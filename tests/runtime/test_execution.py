import pytest
import torch

from detcap.layers.cpu_kernels import CpuKernels
from detcap.runtime.compare import first_difference
from detcap.runtime.execution import Execution


@pytest.mark.parametrize("path", ["auto", "fixed", "stock"])
def test_the_detector_path_switches_nothing_else(path):
    execution, cpu = Execution(detector_path=path), torch.device("cpu")
    assert isinstance(execution.kernels(cpu), CpuKernels)


@pytest.mark.parametrize(
    "actual, expected, words",
    [
        ([1.0, torch.nan, -torch.inf], [1.001, torch.nan, -torch.inf], None),
        ([1.0, 2.0], [1.0, torch.nan], "result['a'] has 2 for nan (1 of 2 values differ)"),
        ([9000], [9001], "result['a'] has 9000 for 9001 (1 of 1 values differ)"),
        ([1], [1, 1], "result['a'] has shape (1,), not (2,)"),
    ],
)
def test_differences_are_named(actual, expected, words):
    assert first_difference({"a": torch.tensor(actual)}, {"a": torch.tensor(expected)}) == words
