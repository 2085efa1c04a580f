"""Build every kernel at an 8B Llama's shapes for one architecture, on a machine with no GPU.

    python -m tests.kernels.compile_kernels 90 [LAYOUT ...]

The real launchers run on CPU tensors against a driver that compiles and does not launch.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from loramux_kernels import gpu
from loramux_kernels.gpu.card import Card
from loramux_kernels.interface import AttentionTiles, HeadNorms, TokenPlaces
from loramux_kernels.operands import FP8, Activations, Product
from loramux_kernels.paging import PagedAdapters, PagedKV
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


def launch_all(dtype, layouts):
    def floats(*shape):
        return torch.empty(*shape, dtype=dtype)

    def ints(*shape):
        return torch.zeros(*shape, dtype=torch.int32)

    def tiles(max_rows):
        return Tiles(ints(8, TILE_COLUMNS), ints(1), max_rows, 8)

    x, qkv, gate_up = floats(8, 4096), floats(8, 6144), floats(8, 2 * 14336)
    adapters = PagedAdapters(floats(4096, 256), 4096, ints(4, 64), ints(4, 800, 2))
    work = LoraTiles(tiles(gpu.lora_tile_rows(8)), tiles(gpu.lora_tile_rows(8)), 1024)
    low = gpu.lora_shrink(x, adapters, work, 0, 3)
    gpu.lora_expand(low, adapters, work, 0, (4096, 1024, 1024))
    gpu.linear(x[:1], floats(6144, 4096), floats(6144))
    gpu.adapter_rows(x, adapters, ints(8), 0, ints(8))
    has_fp8 = gpu.multiplies_fp8(x.device)
    scaled = Product(x, x, x[0], torch.empty(8), torch.empty(4096))
    gpu.add_rms_norm(x, scaled, 1.0, floats(4096), 1e-5, has_fp8)
    gpu.add_rms_norm(x, None, 1.0, x, 1e-5, False)
    gpu.silu_and_multiply(Product(gate_up, gate_up))
    gpu.finish_product(Product(floats(8, 4, 4096)))
    rounded = gpu.quantize_rows(x)

    norms = HeadNorms(floats(128), floats(128), 1e-5)
    places = TokenPlaces(ints(8), ints(8), ints(8))
    attention = AttentionTiles(tiles(1), tiles(gpu.prefill_tile_rows(4)), ints(8, 8))
    pages = floats(2, 32, 8, 2, 16, 128)
    plain = PagedKV(pages[:, 0], ints(4, 64))
    for kv in (plain, PagedKV(pages.to(FP8)[:, 0], ints(4, 64), torch.empty(2, 8, 2, 16))):
        queries = gpu.rope_and_store(Product(qkv, qkv), norms, torch.empty(8, 128), places, kv)
        gpu.attention(queries, kv, attention, 0.1, 4096)

    for layout in layouts:
        weight, _ = draw_weight(layout, 128, 4096, "cpu")
        takes_fp8 = has_fp8 and layout.startswith("fp8") and dtype != torch.float32
        gpu.dequantize(weight, dtype)
        for num_rows in (1, 32, 64, 128, 384, 512):
            rows = floats(num_rows, 4096)
            gpu.quantized_linear(
                gpu.quantize_rows(rows) if takes_fp8 else Activations(rows), weight
            )
        gpu.quantized_grouped_gemm(rounded if takes_fp8 else Activations(x), weight, tiles(64))
    gpu.routed_tiles(ints(8), 1024, True, 16, 8)
    for height in (16, 64):
        gpu.grouped_gemm(x, floats(2, 768, 4096), tiles(height))
    gpu.sample(floats(8, 128256), torch.empty(8, 4), ints(8, 2))


def compile_only(architecture, report):
    """Make every launch compile its kernel as for that card, and pass the result to `report`."""
    triton.runtime.driver.set_active(CompilingDriver(architecture))
    run = JITFunction.run
    JITFunction.run = lambda self, *args, **kwargs: report(
        run(self, *args, **kwargs | {"warmup": True})
    )
    card = Card(divmod(architecture, 10), SHARED_BYTES[architecture])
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
    cubins = {kernel.hash: (kernel, kernel.asm["cubin"]) for kernel in built}.values()
    report = [
        (kernel.name, kernel.metadata.shared, "wgmma" in kernel.asm["ptx"] and count_hazards(cubin))
        for kernel, cubin in cubins
    ]
    print(json.dumps(report))
