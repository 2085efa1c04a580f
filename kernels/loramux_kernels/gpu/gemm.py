"""The base model's 16-bit product: cuBLAS's GEMM, or for a single row our own GEMV."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

# Tuned on an H100. For one row of an 8B Llama, a layer's four products took 145 µs to cuBLAS's 155.
# For 16 rows and more, no shape of Triton kernel beat cuBLAS by more than 2%.
_OUTPUTS_PER_PROGRAM, _MOST_INPUTS_AT_ONCE = 2, 2048


@triton.jit(do_not_specialize=["num_outputs"])
def _gemv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_outputs: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    in_outputs = outputs < num_outputs
    terms = tl.zeros((BLOCK_OUTPUTS, BLOCK_INPUTS), tl.float32)
    for start in range(0, NUM_INPUTS, BLOCK_INPUTS):
        inputs = (start + tl.arange(0, BLOCK_INPUTS))[None, :]
        weight_ptrs = weight_ptr + outputs[:, None] * NUM_INPUTS + inputs
        inside = in_outputs[:, None] & (inputs < NUM_INPUTS)
        weight = tl.load(weight_ptrs, mask=inside, other=0.0, eviction_policy="evict_first")
        x = tl.load(x_ptr + inputs, mask=inputs < NUM_INPUTS, other=0.0)
        terms += weight.to(tl.float32) * x.to(tl.float32)
    total = tl.sum(terms, axis=1)
    tl.store(out_ptr + outputs, total.to(out_ptr.dtype.element_ty), mask=in_outputs)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) != 1:
        return functional.linear(x, weight)
    num_outputs, num_inputs = weight.shape
    out = x.new_empty(1, num_outputs)
    _gemv_kernel[(triton.cdiv(num_outputs, _OUTPUTS_PER_PROGRAM),)](
        x,
        weight,
        out,
        num_outputs,
        NUM_INPUTS=num_inputs,
        BLOCK_INPUTS=min(triton.next_power_of_2(num_inputs), _MOST_INPUTS_AT_ONCE),
        BLOCK_OUTPUTS=_OUTPUTS_PER_PROGRAM,
    )
    return out
