"""Each format's own library quantises one weight, [outputs, inputs].

A writer returns the tensors to store, by the ends of their names, and what they stand for in
float32. That is the library's own reading of them, or is checked against it.
"""

import re
import sys
import zlib
from importlib import import_module, util
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace

import torch

_OLD_QUANTIZERS = Path(sys.prefix, "quantizers")
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def spread(values, like):
    """Repeat one value for each tensor, row, group or block over the matrix `like`."""
    grid = torch.atleast_2d(values.float())
    grid = grid.repeat_interleave(like.shape[0] // grid.shape[0], dim=0)
    return grid.repeat_interleave(like.shape[1] // grid.shape[1], dim=1)


def _unpack(words, bits):
    shifts = torch.arange(0, 8 * words.element_size(), bits)
    return ((words[..., None].long() >> shifts) & (2**bits - 1)).flatten(-2)


def _import_bare(name):
    """Import a module without its package's __init__, which needs transformers 4."""
    package = name.split(".")[0]
    spec = PathFinder.find_spec(package, [str(_OLD_QUANTIZERS)])
    assert spec, f"{package} is not in {_OLD_QUANTIZERS}, where `make test` installs it"
    sys.modules.setdefault(package, util.module_from_spec(spec))
    return import_module(name)


def _fit(weight, g_idx, bits, is_symmetric):
    """Stand in for calibration: a layer of representable weights, and its scales and zeros."""
    groups = weight.float()[:, g_idx.argsort()].unflatten(1, (int(g_idx.max()) + 1, -1))
    high = groups.abs().amax(2) if is_symmetric else groups.amax(2)
    low = -high if is_symmetric else groups.amin(2)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round()
    codes = ((weight / scales[:, g_idx]).round() + zeros[:, g_idx]).clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight.data = (codes - zeros[:, g_idx]) * scales[:, g_idx]
    return linear, scales, zeros


def write_compressed(key, weight, settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationConfig.model_validate(settings).config_groups["group_0"]
    args, parts = scheme.weights, {"weight": weight}
    rows = len(weight) if args.strategy == "tensor" else 1
    rows, columns = args.block_structure or (rows, args.group_size or weight.shape[1])
    tiles = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    if args.strategy == "tensor_group":
        parts["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    scale, zero = calculate_qparams(low, high, args, parts.get("weight_global_scale"))
    if args.strategy == "tensor":
        scale, zero, parts["input_scale"] = scale[0], zero[0], weight.new_tensor([0.125])
    parts |= {"weight_scale": scale, "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    parts = compressor.compress(parts, scheme)

    if "weight" in parts:
        values = parts["weight"].float()
    elif args.type == "float":
        values = FP4[_unpack(parts["weight_packed"], 4)]
    else:
        zeros = 2 ** (args.num_bits - 1)
        if not args.symmetric:
            zeros = spread(_unpack(parts["weight_zero_point"].T, args.num_bits).T, weight)
        values = (_unpack(parts["weight_packed"], args.num_bits) - zeros).float()
    scale = parts["weight_scale"]
    scale = 2 ** (scale - 127.0) if scale.dtype == torch.uint8 else scale.float()
    values = values * spread(scale / parts.get("weight_global_scale", 1), weight)
    in_bfloat16 = compressor.decompress(dict(parts), scheme)["weight"]
    torch.testing.assert_close(in_bfloat16.float(), values, rtol=2**-6, atol=1e-6)
    return parts, values


def write_fp8(key, weight, settings):
    """In blocks, by transformers. No library writes the form with one scale any more."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    if "weight_block_size" in settings:
        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
        parts = Fp8Quantize(owner).convert({"weight": weight})
        return parts, parts["weight"].float() * spread(parts["weight_scale_inv"], weight)
    scale = weight.float().abs().max() / 448
    codes = (weight.float() / scale).to(torch.float8_e4m3fn)
    parts = dict(weight=codes, weight_scale=scale, input_scale=torch.tensor(0.125))
    return parts, codes.float() * scale


def write_gptq(key, weight, settings):
    bits, width = settings["bits"], weight.shape[1]
    library = _import_bare("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = library.QuantLinear(bits, settings["group_size"], width, len(weight), bias=False)
    if settings["desc_act"]:  # modules that read the same input share one order
        seed = zlib.crc32(re.sub(r"([qkv]|gate|up)_proj", "", key).encode())
        order = torch.randperm(width, generator=torch.Generator().manual_seed(seed))
        layer.g_idx = layer.g_idx[order]
    layer.pack(*_fit(weight, layer.g_idx, bits, settings["sym"]))
    parts = layer.state_dict() | {"scales": layer.scales.half()}
    if settings.get("checkpoint_format") == "gptq_v2":
        parts["qzeros"] = parts["qzeros"] + 0x11111111
    return parts, layer(torch.eye(width)).T.detach()


def write_awq(key, weight, settings):
    library, size = _import_bare("awq.modules.linear.gemm"), settings["group_size"]
    linear, scales, zeros = _fit(weight, torch.arange(weight.shape[1]) // size, 4, False)
    layer = library.WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T, zeros=zeros.T)
    layer = layer.cpu()  # it packs on a GPU if there is one
    values = library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
    return layer.state_dict(), values.T


def write_bitsandbytes(key, weight, settings):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(
        weight,
        quant_type=settings["bnb_4bit_quant_type"],
        compress_statistics=settings["bnb_4bit_use_double_quant"],
        quant_storage=getattr(torch, settings["bnb_4bit_quant_storage"]),
    )
    parts = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    state.dtype = torch.float32
    return {"weight": packed} | parts, dequantize_4bit(packed, state)


WRITERS = {
    "compressed-tensors": write_compressed,
    "fp8": write_fp8,
    "gptq": write_gptq,
    "awq": write_awq,
    "bitsandbytes": write_bitsandbytes,
}
