"""Any number of different adapters for the zoo's Llama, each made from its number alone."""

import hashlib
import json

import numpy as np
from safetensors.numpy import save

NUM_LAYERS, VOCAB_SIZE, NUM_LABELS = 3, 300, 3
_SHAPES = {  # outputs, inputs
    "self_attn.q_proj": (128, 128),
    "self_attn.k_proj": (32, 128),
    "self_attn.v_proj": (32, 128),
    "self_attn.o_proj": (128, 128),
    "mlp.gate_proj": (176, 128),
    "mlp.up_proj": (176, 128),
    "mlp.down_proj": (128, 176),
}


def make_files(number):
    """PEFT's two files, by name. The rank, the targets, rsLoRA and DoRA all vary.

    A negative number makes a classifier.
    """
    rng = np.random.default_rng(abs(number))
    lora_rank = int(rng.choice([1, 3, 8, 16, 24]))
    targets = rng.choice(list(_SHAPES), rng.integers(2, len(_SHAPES) + 1), replace=False).tolist()
    use_rslora, use_dora = rng.random() < 0.2, rng.random() < 0.1
    scaling = 16 / (lora_rank**0.5 if use_rslora else lora_rank)
    tensors = {}
    for layer in range(NUM_LAYERS):
        for target in targets:
            outputs, inputs = _SHAPES[target]
            path = f"base_model.model.model.layers.{layer}.{target}"
            tensors[f"{path}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (lora_rank, inputs))
            deviation = 0.5 / scaling / lora_rank**0.5
            tensors[f"{path}.lora_B.weight"] = rng.normal(0, deviation, (outputs, lora_rank))
            if use_dora:
                tensors[f"{path}.lora_magnitude_vector"] = rng.uniform(0.7, 1.3, outputs)
    if number < 0:
        tensors["base_model.model.score.weight"] = rng.normal(0, 0.1, (NUM_LABELS, 128))
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if number < 0 else "CAUSAL_LM",
        "r": lora_rank,
        "lora_alpha": 16,
        "target_modules": [target.partition(".")[2] for target in targets],
        "use_rslora": use_rslora,
        "use_dora": use_dora,
    }
    return {
        "adapter_config.json": json.dumps(config).encode(),
        "adapter_model.safetensors": save({k: v.astype(np.float32) for k, v in tensors.items()}),
    }


def write_files(files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def version_of(files):
    """Worked out here, so that the server's word is not taken for which weights a version has."""
    lines = [f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files)]
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:32]
