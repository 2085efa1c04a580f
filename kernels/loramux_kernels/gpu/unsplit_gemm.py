"""A 16-bit product in which each sum runs through the inputs in order, for any number of rows.

cuBLAS splits the inputs when there are few rows, which changes their bits. This computes W @ x.T:
with 64 outputs or more on the left, every tiling uses the same tensor-core instruction.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.card import Card, find_card


class _Block(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    num_warps: int
    num_stages: int


_BLOCKS = (
    _Block(16, 64, 256, 4, 4),
    _Block(64, 64, 128, 4, 5),
    _Block(128, 64, 128, 4, 4),
    _Block(128, 128, 64, 8, 5),
    _Block(256, 128, 64, 8, 4),
)
_FLOAT32 = _Block(16, 64, 32, 4, 1)
_LOAD_COST = 64  # of bringing in one row or output of a block, in multiplications


@triton.jit(do_not_specialize=["num_rows"])
def _unsplit_gemm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[None, :].to(tl.int64)
    outputs = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[:, None]
    inputs = tl.arange(0, BLOCK_INPUTS)
    # Outputs past the end wrap round, so that no load of weights needs a mask for them.
    weight_ptrs = weight_ptr + (outputs % num_outputs).to(tl.int64) * NUM_INPUTS + inputs[None, :]
    x_ptrs = x_ptr + rows * NUM_INPUTS + inputs[:, None]
    total = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    for start in range(0, NUM_INPUTS, BLOCK_INPUTS):
        inside = inputs < (BLOCK_INPUTS if NUM_INPUTS % BLOCK_INPUTS == 0 else NUM_INPUTS - start)
        weight = tl.load(weight_ptrs + start, mask=inside[None, :], other=0.0)
        x = tl.load(x_ptrs + start, mask=inside[:, None] & (rows < num_rows), other=0.0)
        total = tl.dot(weight, x, total, input_precision="ieee")
    out = total.to(out_ptr.dtype.element_ty)
    stored = (rows < num_rows) & (outputs < num_outputs)
    tl.store(out_ptr + rows * num_outputs + outputs, out, mask=stored)


def _choose_block(num_rows: int, num_outputs: int, card: Card) -> _Block:
    """The one whose waves of programs end soonest, with as many stages as the card can hold."""

    def cost(block: _Block) -> int:
        count = triton.cdiv(num_rows, block.rows) * triton.cdiv(num_outputs, block.outputs)
        each = block.rows * block.outputs + _LOAD_COST * (block.rows + block.outputs)
        return int(triton.cdiv(count, card.num_multiprocessors) * each)

    block = min(_BLOCKS, key=cost)
    stage_bytes = 2 * (block.rows + block.outputs) * block.inputs
    return block._replace(num_stages=min(block.num_stages, card.shared_bytes // stage_bytes))


def unsplit_linear(x: Tensor, weight: Tensor) -> Tensor:
    (num_outputs, num_inputs), card = weight.shape, find_card(x.device)
    is_tuned = x.dtype != torch.float32
    block = _choose_block(len(x), num_outputs, card) if card and is_tuned else _FLOAT32
    out = x.new_empty(len(x), num_outputs)
    _unsplit_gemm_kernel[triton.cdiv(len(x), block.rows), triton.cdiv(num_outputs, block.outputs)](
        x,
        weight,
        out,
        len(x),
        num_outputs,
        num_inputs,
        *block[:3],
        num_warps=block.num_warps,
        num_stages=block.num_stages,
    )
    return out
