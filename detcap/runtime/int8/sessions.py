"""Writing ONNX graphs, and running them."""

import os
from typing import Any

import numpy as np
from torch import Tensor

INPUT = "input"
# Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights would overflow. All
# processors get 7 bits, so that they give the same results.
WEIGHT_LEVELS = 63
_CONTRIBUTED = "com.microsoft"


class GraphWriter:
    """Collects nodes. Arrays, tensors and NumPy numbers among their inputs become constants."""

    def __init__(self) -> None:
        import onnx

        self._onnx = onnx
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def node(self, kind: str, *inputs: Any, contributed: bool = False, **options: Any) -> str:
        """Add a node, and return its result's name. `contributed`: it is ONNX Runtime's own."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        result, domain = f"n{len(self._nodes)}", _CONTRIBUTED if contributed else ""
        make = self._onnx.helper.make_node
        self._nodes.append(make(kind, names, [result], domain=domain, **options))
        return result

    def finish(self, inputs: dict[str, type], outputs: list[str]) -> bytes:
        """The model, given its inputs' NumPy types. It has fp32 outputs, and takes any shapes."""
        helper = self._onnx.helper

        def declare(name: str, kind: type = np.float32) -> Any:
            code = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
            return helper.make_tensor_value_info(name, code, None)

        ends = [declare(*x) for x in inputs.items()], list(map(declare, outputs))
        graph = helper.make_graph(self._nodes, "int8", *ends, self._constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIBUTED, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

    def _constant(self, value: Any) -> str:
        array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
        name = f"c{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(array, name))
        return name


def start_session(model: bytes, threads: int) -> Any:
    """An ONNX Runtime session on the CPU."""
    # Its telemetry is on by default. The variable is read when the library loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # it would keep a plan for each size of photo
    # PyTorch's threads need the cores between calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Smaller pieces of work, so that no thread waits long for a slower one.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
