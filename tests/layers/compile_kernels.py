"""Compiles every Triton kernel for an H100. Needs no GPU, but the interpreter must be off."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from detcap.doctor import kernels
from detcap.layers import backend
from detcap.layers.boxes_triton import match_kernel, overlap_kernel, sweep_kernel
from detcap.layers.roi_align_triton import pool_kernel

H100 = GPUTarget("cuda", 90, 32)


def build(kernel, types, **constants):
    types = types.split() + ["constexpr"] * len(constants)
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
    assert triton.compile(source, target=H100).asm["cubin"]
    print("compiled", kernel.__name__)


build(overlap_kernel, "*fp32 *i64 *i64 fp32 i32", WORDS=63)
build(sweep_kernel, "*i64 *u8 *u8 i32", WORDS=63, WIDTH=64)
for second in False, True:
    types = "*fp32 *fp32 *i32 *fp32 *fp32 *i64 *u8 i32 i32 i32"
    build(match_kernel, types, SECOND=second, BLOCK=1024)
for maps, pooled, ratio in ("fp16", "fp16", 0), ("bf16", "bf16", 2), ("fp32", "bf16", 0):
    build(
        pool_kernel,
        f"*{maps} *{pooled} *fp32 *i64 i32 fp32 i32 i32 i32",
        **{"CHANNELS": 256, "ROWS": 7, "COLUMNS": 7, "RATIO": ratio, "ALIGNED": not ratio},
        **{"BACKWARD": maps != pooled, "BLOCK": 256, "WIDTH": 8},
    )


def compile_only(kernel, *args, run=triton.JITFunction.run, **options):
    assert run(kernel, *args, **options | {"warmup": True}).asm["cubin"]
    print("compiled", kernel.__name__)


# The rest are compiled for the arguments that their own launchers give them.
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: H100,
    )
)
triton.JITFunction.run, backend.has_triton = compile_only, lambda device: True
list(kernels.fused_cases(torch.device("cpu"), torch.float16))
