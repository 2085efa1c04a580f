"""Random weights in every device layout, each with its value worked out in float64."""

import torch

from loramux_kernels.operands import E2M1, FP8, QuantizedWeight, pack_nibbles

TABLE = tuple((torch.linspace(-1, 1, 16) ** 3 + 0.01).tolist())
LAYOUTS = {
    "fp8_by_row": dict(codes=FP8, row_scales=True),
    "fp8_blocks": dict(codes=FP8, group_size=128, rows_per_scale=16),
    "fp8_half_blocks": dict(codes=FP8, group_size=64),
    "int8_by_row": dict(codes=torch.int8, row_scales=True),
    "int8_zeros": dict(codes=torch.int8, group_size=32, zeros=True, scales=torch.float16),
    "int4": dict(group_size=128, scales=torch.float16),
    "int4_zeros": dict(group_size=32, zeros=True, scales=torch.bfloat16),
    "int4_whole_rows": dict(group_size=2**20, zeros=True),
    "table": dict(group_size=64, table=TABLE),
    "mxfp4": dict(group_size=32, table=E2M1, scales=torch.bfloat16),
    "table_fp8_scales": dict(group_size=16, table=E2M1, scales=FP8, row_scales=True),
}


def draw_weight(layout, num_outputs, num_inputs, device, num_experts=None):
    """Returns the weight, and W as float64 [experts if any, outputs, inputs]."""
    options, lead = LAYOUTS[layout], () if num_experts is None else (num_experts,)
    shape, group_size = (*lead, num_outputs, num_inputs), options.get("group_size", 2**20)
    fields = {"table": options.get("table")}
    if "codes" in options:
        codes = (torch.randn(shape, device=device) * 40).clamp(-128, 127).to(options["codes"])
        values = codes.double()
    else:
        codes = torch.randint(16, shape, dtype=torch.uint8, device=device)
        table = torch.tensor(fields["table"] or range(-8, 8), device=device)
        values, codes = table[codes.int()].double(), pack_nibbles(codes.flatten(0, -2))
        codes = codes.view(*shape[:-1], -1)

    rows_per_scale = options.get("rows_per_scale", 1)
    groups = torch.arange(num_inputs, device=device) // group_size
    columns = torch.arange(num_outputs, device=device) // rows_per_scale
    by_group = (*lead, int(groups[-1]) + 1, num_outputs // rows_per_scale)
    if options.get("zeros"):
        fields["zeros"] = torch.randint(-8, 8, by_group, dtype=torch.int8, device=device)
        values -= fields["zeros"][..., groups[None, :], columns[:, None]]
    if "group_size" in options:
        scales = torch.rand(by_group, device=device) / 10 + 0.01
        fields["scales"] = scales.to(options.get("scales", torch.float32))
        values *= fields["scales"].double()[..., groups[None, :], columns[:, None]]
    if options.get("row_scales"):
        fields["row_scales"] = torch.rand(shape[:-1], device=device) / 10 + 0.01
        values *= fields["row_scales"][..., None]
    return QuantizedWeight(codes, num_inputs, group_size, **fields), values
