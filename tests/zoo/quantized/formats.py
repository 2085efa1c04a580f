"""The `quantization_config` of each format. Groups and blocks divide at two shards."""

GROUP = 128


def compressed(layout, weights, activations=None):
    """As llm-compressor's presets write it."""
    group = dict(targets=["Linear"], weights=weights, input_activations=activations)
    return dict(
        quant_method="compressed-tensors",
        format=f"{layout}-quantized",
        quantization_status="compressed",
        config_groups={"group_0": group},
        ignore=["lm_head", "re:.*mlp.gate$"],
    )


def bitsandbytes(kind, is_double, storage="uint8", skipped=()):
    return dict(
        quant_method="bitsandbytes",
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=is_double,
        bnb_4bit_quant_storage=storage,
        bnb_4bit_compute_dtype="bfloat16",
        llm_int8_skip_modules=["lm_head", *skipped],
    )


FLOAT8, INT8 = dict(num_bits=8, type="float"), dict(num_bits=8, type="int")
FLOAT4, INT4 = dict(num_bits=4, type="float"), dict(num_bits=4, type="int")
BY_TENSOR, BY_ROW = dict(strategy="tensor"), dict(strategy="channel")
BY_GROUP, BY_TOKEN = dict(strategy="group", group_size=GROUP), dict(strategy="token", dynamic=True)
BY_BLOCK = dict(strategy="block", block_structure=[GROUP, GROUP])
NVFP4 = dict(strategy="tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn")
MXFP4 = dict(strategy="group", group_size=32, scale_dtype="torch.uint8")
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", fmt="e4m3")
GPTQ = dict(quant_method="gptq", bits=4, group_size=GROUP, sym=True, desc_act=False)

FORMATS = {
    "ct_fp8_dynamic": compressed("float", FLOAT8 | BY_ROW, FLOAT8 | BY_TOKEN),
    "ct_fp8_static": compressed("float", FLOAT8 | BY_TENSOR, FLOAT8 | BY_TENSOR),
    "ct_fp8_block": compressed("float", FLOAT8 | BY_BLOCK, FLOAT8 | BY_GROUP | dict(dynamic=True)),
    "ct_w8a8": compressed("int", INT8 | BY_ROW, INT8 | BY_TOKEN),
    "ct_w8a16": compressed("pack", INT8 | BY_ROW),
    "ct_w4a16": compressed("pack", INT4 | BY_GROUP),
    "ct_w4a16_asym": compressed("pack", INT4 | BY_GROUP | dict(symmetric=False)),
    "ct_mxfp4": compressed("mxfp4-pack", FLOAT4 | MXFP4),
    "ct_nvfp4": compressed("nvfp4-pack", FLOAT4 | NVFP4),
    "fp8_block": FP8 | dict(weight_block_size=[GROUP, GROUP]),
    "fp8_tensor": FP8 | dict(activation_scheme="static", ignored_layers=["lm_head"]),
    "gptq": GPTQ,
    "gptq_int8": GPTQ | dict(bits=8, group_size=-1),
    "gptq_desc_act": GPTQ | dict(group_size=32, sym=False, desc_act=True),
    "gptq_v2": GPTQ | dict(sym=False, checkpoint_format="gptq_v2"),
    "awq": dict(quant_method="awq", bits=4, group_size=GROUP, zero_point=True, version="gemm"),
    "nf4": bitsandbytes("nf4", is_double=True),
    "nf4_single": bitsandbytes("nf4", is_double=False, storage="bfloat16"),
    "nf4_dynamic": bitsandbytes(
        "nf4", is_double=True, skipped=["model.layers.1.mlp", "model.layers.0.self_attn.k_proj"]
    ),
    "fp4": bitsandbytes("fp4", is_double=False),
}
