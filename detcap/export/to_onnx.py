"""A traced graph in ONNX, with only such operators as ONNX Runtime has kernels for."""

import logging
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18 as op
from onnxscript import optimizer, rewriter
from torch.export import ExportedProgram

from .graph import INPUTS, OUTPUTS

OPSET = 18
MAX_BYTES = 2**31  # of a protobuf message


def to_onnx(program: ExportedProgram) -> bytes:
    """The content of an ONNX file, weights included."""
    if (size := sum(x.nbytes for x in program.constants.values())) > 0.99 * MAX_BYTES:
        raise ValueError(
            f"the weights take {size / 1e9:.1f} GB, and an ONNX file holds 2; use --format pt2"
        )
    model = _convert(program)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    model = rewriter.rewrite(model, [_WhereOfMasks.rule()])
    passes.CommonSubexpressionEliminationPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # it weighs more than the nodes
    model.producer_name = "detcap"
    model.graph.inputs[0].shape = ir.Shape(["height", "width", 3])
    return ir.to_proto(model).SerializeToString()


def _convert(program: ExportedProgram) -> ir.Model:
    their_logger = logging.getLogger("torch.onnx")
    level = their_logger.level
    their_logger.setLevel(logging.ERROR)  # it would warn about its own annotations
    try:
        converted = torch.onnx.export(
            program,
            input_names=INPUTS,
            output_names=OUTPUTS,
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
            dynamo=True,
            optimize=False,  # ten times as long as folding constants, for a tenth fewer nodes
            verbose=False,
        )
    finally:
        their_logger.setLevel(level)
    assert converted is not None
    return converted.model


def _stable_sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK puts equal values in the order of their indices."""
    dim %= len(x.shape)
    keys: Any = op.Cast(x, to=ir.DataType.INT32) if x.dtype.itemsize == 1 else x
    _, order = op.TopK(keys, op.Shape(x, start=dim, end=dim + 1), axis=dim, largest=descending)
    return op.GatherElements(x, order, axis=dim), order


class _WhereOfMasks(rewriter.RewriteRuleClassBase):
    """ONNX Runtime cannot choose between booleans."""

    def pattern(self, op: Any, condition: Any, a: Any, b: Any) -> Any:
        return op.Where(condition, a, b, _outputs=["chosen"])

    def check(self, op: Any, *_: Any, **matched: Any) -> Any:
        return matched["chosen"].dtype == ir.DataType.BOOL

    def rewrite(self, op: Any, condition: Any, a: Any, b: Any, **_: Any) -> Any:
        return op.Or(op.And(condition, a), op.And(op.Not(condition), b))
