"""Build every kernel at real models' shapes for one architecture, on a machine with no GPU.

    python -m tests.kernels.compile_kernels 90 [LAYOUT ...]

The real launchers run on CPU tensors against a driver that compiles and does not launch. Naming
layouts of weights leaves out the others, and the attention of families other than Llama.
"""

import json
import sys
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from loramux_kernels import gpu
from loramux_kernels.gpu.card import Card
from loramux_kernels.gpu.invariant import INVARIANT
from loramux_kernels.interface import (
    AttentionTiles,
    DeltaHeads,
    HeadNorms,
    QkvLayout,
    SequenceTiles,
    TokenPlaces,
)
from loramux_kernels.operands import (
    FP8,
    GELU_TANH,
    SILU,
    Activation,
    Activations,
    Branch,
    Product,
    RmsNorm,
)
from loramux_kernels.paging import PagedAdapters, PagedKV, PagedState
from loramux_kernels.tiles import TILE_COLUMNS, LoraTiles, Tiles
from tests.kernels.hazards import count_hazards
from tests.kernels.quantized import LAYOUTS, draw_weight

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class CompilingDriver:
    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def ints(*shape):
    return torch.zeros(*shape, dtype=torch.int32)


def tiles(max_rows):
    return Tiles(ints(8, TILE_COLUMNS), ints(1), max_rows, 8)


def launch_all(dtype, layouts):
    floats = partial(torch.empty, dtype=dtype)
    x, qkv, gate_up = floats(8, 4096), floats(8, 6144), floats(8, 2 * 14336)
    adapters = PagedAdapters(floats(4096, 256), 4096, ints(4, 64), ints(4, 800, 2))
    work = LoraTiles(tiles(gpu.lora_tile_rows(8)), tiles(gpu.lora_tile_rows(8)), 1024)
    low = gpu.lora_shrink(x, adapters, work, 0, 3)
    gpu.lora_expand(low, adapters, work, 0, (4096, 1024, 1024))
    gpu.linear(x[:1], floats(6144, 4096))
    for num_rows in (1, 512) if len(layouts) < len(LAYOUTS) else (1, 64, 256, 512, 2048):
        INVARIANT.linear(floats(num_rows, 4096), floats(4096, 4096))
    gpu.adapter_rows(x, adapters, ints(8), 0, ints(8))
    has_fp8 = gpu.multiplies_fp8(x.device)
    scaled = Product(x, x, x[0], torch.empty(8), torch.empty(4096))
    gpu.add_rms_norm(x, Branch(scaled), RmsNorm(floats(4096), 1e-5), has_fp8)
    gpu.add_rms_norm(x, None, RmsNorm(x, 1e-5), False)
    gpu.activate_and_multiply(Product(gate_up, gate_up), SILU)
    tall, sums = LoraTiles(*[tiles(gpu.lora_tile_rows(2048))] * 2, 1024), torch.empty(2, 8, 2, 1024)
    for terms in ((), (None, gate_up[0], torch.empty(8), torch.empty(2 * 14336))):
        gpu.expand_and_activate(Product(gate_up, *terms), sums, adapters, tall, 0, SILU)
    gpu.expand_and_activate(Product(floats(8, 8, 2048)), sums, adapters, tall, 0, SILU)
    gpu.finish_product(Product(floats(8, 4, 4096)))
    rounded = gpu.quantize_rows(x)

    norms = HeadNorms(floats(128), floats(128), 1e-5)
    places = TokenPlaces(ints(8), ints(8), ints(8))
    attention = AttentionTiles(
        tiles(1), tiles(gpu.prefill_tile_rows(4, 128, dtype)), (ints(8, 8),) * 2
    )
    pages = floats(2, 32, 8, 2, 16, 128)
    plain = PagedKV(pages[:, 0], ints(4, 64))
    for kv in (plain, PagedKV(pages.to(FP8)[:, 0], ints(4, 64), torch.empty(2, 8, 2, 16))):
        queries = gpu.rope_and_store(Product(qkv, qkv), norms, torch.empty(8, 128), places, kv)
        gpu.attention(queries, kv, attention, 0.1, 0)

    for layout in layouts:
        weight, _ = draw_weight(layout, 128, 4096, "cpu")
        takes_fp8 = has_fp8 and layout.startswith("fp8") and dtype != torch.float32
        gpu.dequantize(weight, dtype)
        for num_rows in (1, 32, 64, 128, 384, 512):
            rows = floats(num_rows, 4096)
            gpu.quantized_linear(
                gpu.quantize_rows(rows) if takes_fp8 else Activations(rows), weight
            )
        for work in (tiles(32), tiles(64)) if layout == "mxfp4" else (tiles(64),):
            gpu.quantized_grouped_gemm(rounded if takes_fp8 else Activations(x), weight, work)
    gpu.routed_tiles(ints(8), 1024, True, 16, 8)
    for height in (16, 32, 64):
        gpu.grouped_gemm(x, floats(2, 768, 4096), tiles(height))
    gpu.combine_experts(Product(x, x, x, bias_rows=ints(8)), ints(2, 4).long(), floats(2, 4))
    gpu.sample(floats(8, 128256), torch.empty(8, 4), ints(8, 2))
    gpu.logprobs(floats(8, 128256), ints(8, 3).long())


# Query heads, KV heads, their size, the product that holds them, and attention's options.
OTHER_HEADS = {
    "gemma3_12b": (16, 8, 256, QkvLayout.QKV, dict(soft_cap=50.0)),
    "gemma4_12b": (16, 1, 512, QkvLayout.QK, {}),
    "gemma4_e4b": (8, 2, 512, QkvLayout.Q, {}),
    "qwen3_5_27b": (24, 4, 256, QkvLayout.GATED_QKV, {}),
    "gpt_oss": (64, 8, 64, QkvLayout.QKV, dict(sinks=torch.empty(64))),
}


def launch_other_families(dtype, heads):
    """What Llama does not use, at the shapes of the models that do."""
    floats = partial(torch.empty, dtype=dtype)
    x, norm = floats(8, 3840), RmsNorm(floats(3840), 1e-6, 1.0)
    gpu.add_rms_norm(x, Branch(Product(x, x), 1.0, norm, 0.9), norm, False)
    gpu.add_rms_norm(x, Branch(Product(x), 1.0, norm), None, False)
    for activation in (GELU_TANH, Activation("silu", 1.702, 7.0)):
        gpu.activate_and_multiply(Product(x, x), activation)
    gpu.gate_heads(floats(8, 8, 128), RmsNorm(floats(128), 1e-6), Product(x, x), SILU, 0, 128)

    places = TokenPlaces(ints(8), ints(8), ints(8))
    for num_heads, num_kv_heads, head_dim, layout, options in map(OTHER_HEADS.get, heads):
        others = {"QKV": 2 * num_kv_heads, "QK": num_kv_heads, "Q": 0}
        width = (num_heads + others.get(layout.name, num_heads + 2 * num_kv_heads)) * head_dim
        norms = HeadNorms(floats(head_dim), floats(head_dim), 1e-6, 1.0, norms_values=True)
        height = gpu.prefill_tile_rows(num_heads // num_kv_heads, head_dim, dtype)
        work = AttentionTiles(tiles(1), tiles(height), (ints(8, num_kv_heads),) * 2)
        pages = floats(2, num_kv_heads, 2, 16, head_dim)
        rounded = PagedKV(pages.to(FP8), ints(4, 64), torch.empty(pages.shape[:4]))
        for kv in [PagedKV(pages, ints(4, 64))] + [rounded] * (dtype != torch.float32):
            qkv, cos_sin = Product(floats(8, width)), torch.empty(8, 64)
            queries = gpu.rope_and_store(qkv, norms, cos_sin, places, kv, layout)
            gpu.attention(queries, kv, work, 0.1, 1024, **options)


def launch_recurrent(dtype):
    """At the shapes of Qwen3.5 9B and LFM2 1.2B."""
    floats = partial(torch.empty, dtype=dtype)
    work = SequenceTiles(tiles(1), tiles(2048))
    state = PagedState(torch.empty(2, 8, 128 * 128), ints(4, 128), 34)
    qkv, gates, inputs = floats(8, 8192), floats(8, 4096 + 64), floats(8, 3 * 2048)
    gpu.causal_conv(Product(qkv, qkv), torch.empty(4, 8192), False, state, work)
    heads = DeltaHeads(16, 32, 128, 128)
    gpu.delta_rule(qkv, Product(gates, gates), torch.empty(2, 32), heads, state, work)
    state = PagedState(torch.empty(2, 24, 2048), ints(4, 128), 2)
    gpu.causal_conv(Product(inputs, inputs), torch.empty(3, 2048), True, state, work)


def compile_only(architecture, report):
    """Make every launch compile its kernel as for that card, and pass the result to `report`."""
    triton.runtime.driver.set_active(CompilingDriver(architecture))
    run = JITFunction.run
    JITFunction.run = lambda self, *args, **kwargs: report(
        run(self, *args, **kwargs | {"warmup": True})
    )
    card = Card(divmod(architecture, 10), SHARED_BYTES[architecture], 132)
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith(gpu.__name__) and hasattr(
            module, "find_card"
        ):
            module.find_card = lambda device: card


if __name__ == "__main__":
    built = []
    compile_only(int(sys.argv[1]), built.append)
    launch_all(torch.bfloat16, sys.argv[2:] or LAYOUTS)
    launch_all(torch.float32, ["int4_zeros"])
    for dtype in [torch.bfloat16] if sys.argv[2:] else [torch.bfloat16, torch.float32]:
        launch_other_families(dtype, [] if sys.argv[2:] else OTHER_HEADS)
        launch_recurrent(dtype)
    cubins = {kernel.hash: (kernel, kernel.asm["cubin"]) for kernel in built}.values()
    report = [
        (kernel.name, kernel.metadata.shared, "wgmma" in kernel.asm["ptx"] and count_hazards(cubin))
        for kernel, cubin in cubins
    ]
    print(json.dumps(report))
