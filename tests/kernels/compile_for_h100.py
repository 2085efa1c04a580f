"""Build the sm_90 binary of every kernel at an 8B Llama's shapes, on a machine with no GPU.

The real launchers run on CPU tensors against a driver that compiles and does not launch.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from loramux_kernels import gpu
from loramux_kernels.interface import AttentionTiles, HeadNorms, TokenPlaces
from loramux_kernels.paging import PagedAdapters, PagedKV
from loramux_kernels.tiles import TILE_COLUMNS, LoraTiles, Tiles


class CompilingDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launch_all(dtype):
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
    gpu.add_rms_norm(x, x, x, 1.0, floats(4096), 1e-5)
    gpu.silu_and_multiply(gate_up, gate_up)

    kv = PagedKV(floats(2, 32, 8, 2, 16, 128)[:, 0], ints(4, 64))
    norms, places = (
        HeadNorms(floats(128), floats(128), 1e-5),
        TokenPlaces(ints(8), ints(8), ints(8)),
    )
    queries = gpu.rope_and_store(qkv, qkv, norms, torch.empty(8, 128), places, kv)
    attention = AttentionTiles(tiles(1), tiles(gpu.prefill_tile_rows(4)), ints(8, 8))
    gpu.attention(queries, kv, attention, 0.1, 4096)
    gpu.routed_tiles(ints(8), 1024, True, 16, 8)
    for height in (16, 64):
        gpu.grouped_gemm(x, floats(2, 768, 4096), tiles(height))
    gpu.sample(floats(8, 128256), torch.empty(8, 4), ints(8, 2))


def compile_only(report):
    """Make every launch compile its kernel, and pass the result to `report`."""
    triton.runtime.driver.set_active(CompilingDriver())
    run = JITFunction.run
    JITFunction.run = lambda self, *args, **kwargs: report(
        run(self, *args, **kwargs | {"warmup": True})
    )


if __name__ == "__main__":
    built = []
    compile_only(built.append)
    for dtype in (torch.bfloat16, torch.float32):
        launch_all(dtype)
    print(json.dumps([(k.name, len(k.asm["cubin"]), k.metadata.shared) for k in built]))
