"""How a model runs: which detector code, in which precision, and whether as a CUDA graph."""

import contextlib
from dataclasses import dataclass, field

import torch
from detectron2.config import CfgNode

from ..config import one_of, within
from ..layers.cpu_kernels import CpuKernels, has_fast_bf16
from .int8.calibration import Calibration

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Execution:
    """The choice of detector path, precision and graphs. `add_detcap_config` has the options."""

    detector_path: str = "auto"
    cuda_graph: bool = True
    precision: str = "auto"
    nms_candidates: int = 2048
    calibration: Calibration = field(default_factory=Calibration)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Execution":
        """Read and check the keys under MODEL.CAPTION."""
        options, key = cfg.MODEL.CAPTION, "MODEL.CAPTION"
        int8 = options.PRECISION == "int8"
        execution = cls(
            one_of(f"{key}.DETECTOR_PATH", options.DETECTOR_PATH, ["auto", "fixed", "stock"]),
            options.CUDA_GRAPH,
            one_of(f"{key}.PRECISION", options.PRECISION, ["auto", *_DTYPES, "int8"]),
            within(f"{key}.NMS_CANDIDATES", options.NMS_CANDIDATES, 1),
            Calibration.from_config(cfg) if int8 else Calibration(),
        )
        execution.uses_int8(torch.device(cfg.MODEL.DEVICE))  # fails early
        return execution

    def uses_int8(self, device: torch.device) -> bool:
        """Whether inference runs the dense layers in int8. The caller's own autocast forbids it."""
        if self.precision == "int8" and device.type != "cpu":
            raise ValueError(
                f"int8 runs on a CPU, not on {device}; choose the CPU (--device, or MODEL.DEVICE) "
                "or another precision"
            )
        return self.precision == "int8" and not torch.is_autocast_enabled("cpu")

    def uses_graphs(self, device: torch.device) -> bool:
        """Whether work on this device is captured as CUDA graphs."""
        return self.cuda_graph and device.type == "cuda"

    def path(self, needs_stock: str | None, graphs: bool, training: bool) -> tuple[bool, str]:
        """Whether to take the fixed-shape path, and why.

        Args:
            needs_stock: why the detector has no such path; None if it has one.
            graphs: whether the work would be a CUDA graph.
            training: whether it is a training step.
        """
        if self.detector_path == "fixed" and needs_stock:
            raise ValueError(f'MODEL.CAPTION.DETECTOR_PATH cannot be "fixed": {needs_stock}')
        if self.detector_path != "auto":
            return self.detector_path == "fixed", "MODEL.CAPTION.DETECTOR_PATH says so"
        if needs_stock:
            return False, needs_stock
        if graphs:
            return True, "it can be replayed as one CUDA graph"
        return not training, "it is the faster one without CUDA graphs"

    def kernels(self, device: torch.device) -> contextlib.AbstractContextManager:
        """A context with faster kernels for inference on a CPU, on either detector path."""
        return CpuKernels() if device.type == "cpu" else contextlib.nullcontext()

    def dtype(self, device: torch.device, training: bool) -> torch.dtype:
        """The type to compute in. Training never takes fp16, which would need loss scaling."""
        if self.precision == "int8":  # what lies between the dense layers
            return torch.float32
        if self.precision != "auto" and not (training and self.precision == "fp16"):
            return _DTYPES[self.precision]
        if device.type == "cuda":
            has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
            return (torch.bfloat16 if has_bf16 else torch.float32) if training else torch.float16
        has_bf16 = device.type == "cpu" and has_fast_bf16()
        return torch.bfloat16 if has_bf16 and not training else torch.float32

    def inference_type(self, device: torch.device) -> str:
        """The name of what inference computes in, for reports and for the keys of caches."""
        return str(torch.int8 if self.uses_int8(device) else self.dtype(device, training=False))

    def autocast(self, device: torch.device, training: bool) -> contextlib.AbstractContextManager:
        """A context that computes in `dtype`, unless the caller's own autocast is active."""
        dtype = self.dtype(device, training)
        if dtype == torch.float32 or torch.is_autocast_enabled(device.type):
            return contextlib.nullcontext()
        return torch.autocast(device.type, dtype)
