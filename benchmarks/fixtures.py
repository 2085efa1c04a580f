"""Model folders without weights, and adapters with random ones. Each is written once."""

import json
import os
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

ROOT = Path(tempfile.gettempdir(), "loramux-benchmarks")
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

ModuleShapes = dict[tuple[int, int], list[str]]
"""The paths of an adapter's modules, grouped by (outputs, inputs)."""

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
    "dtype": "bfloat16",
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QWEN3_30B_A3B = LLAMA_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
# Random weights repeat themselves, so n-gram drafts would flatter us.
SETTINGS: dict[str, Any] = {"random_weights": True, "prefix_cache": False, "speculation": "off"}
_DELTA_SIZE = 0.3  # of a projection's output: enough to change most greedy tokens


def write_model(name: str, config: dict[str, Any]) -> Path:
    folder = ROOT / name / "model"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(model: Path) -> None:
    """A byte-level BPE as large as the model's vocabulary, so that detokenising costs its usual."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocab_size = json.loads((model / "config.json").read_text())["vocab_size"]
    tokens, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    stems = ["Ġ"]  # the byte-level space
    for stem in stems:
        for letter in "abcdefghijklmnopqrstuvwxyz"[: vocab_size - len(tokens)]:
            merges.append((stem, letter))
            tokens.append(stem + letter)
            stems.append(stem + letter)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(model / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))


def write_adapters(
    folder: Path,
    config: dict[str, Any],
    names: Iterable[str],
    lora_rank: int = 16,
    targets: Sequence[str] = PROJECTIONS,
    num_labels: int = 0,
) -> dict[str, Path]:
    """Write PEFT folders, each with weights of its own, and return them by name."""
    score = torch.randn(num_labels, config["hidden_size"]) if num_labels else None
    return write_factors(folder, _module_shapes(config, targets), names, lora_rank, score)


def write_factors(
    folder: Path,
    shapes: ModuleShapes,
    names: Iterable[str],
    lora_rank: int = 16,
    score: torch.Tensor | None = None,
) -> dict[str, Path]:
    """The same for any modules. With a `score` head they are classifiers."""
    targets = sorted({path.rpartition(".")[2] for paths in shapes.values() for path in paths})
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def write(name: str) -> Path:
        adapter = folder / name
        if (adapter / "adapter_config.json").exists():
            return adapter
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        tensors = {} if score is None else {"base_model.model.score.weight": score}
        for (outputs, inputs), paths in shapes.items():
            for factor, shape, deviation in (
                ("lora_A", (lora_rank, inputs), inputs**-0.5),
                ("lora_B", (outputs, lora_rank), _DELTA_SIZE * lora_rank**-0.5),
            ):
                drawn = torch.empty(len(paths), *shape, dtype=torch.bfloat16, device=device)
                drawn = drawn.normal_(0, deviation, generator=generator).cpu()
                keys = [f"base_model.model.model.{path}.{factor}.weight" for path in paths]
                tensors |= dict(zip(keys, drawn, strict=True))
        adapter.mkdir(parents=True, exist_ok=True)
        save_file(tensors, adapter / "adapter_model.safetensors")
        settings = {"r": lora_rank, "lora_alpha": lora_rank, "target_modules": targets}
        settings |= {} if score is None else {"task_type": "SEQ_CLS"}
        (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **settings}))
        return adapter

    names = list(names)
    with ThreadPoolExecutor(8) as threads:
        folders = dict(zip(names, threads.map(write, names), strict=True))
    os.sync()  # or the disk would be busy with them during a timed run
    return folders


def _module_shapes(config: dict[str, Any], targets: Sequence[str]) -> ModuleShapes:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    inner = config.get("moe_intermediate_size", inner)
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    attention = [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
    mlp = [(inner, hidden), (inner, hidden), (hidden, inner)]
    mlps = [f"mlp.experts.{expert}" for expert in range(config.get("num_experts", 0))] or ["mlp"]
    shapes: ModuleShapes = {}
    for name, shape in zip(PROJECTIONS, attention + mlp, strict=True):
        for block in (
            (["self_attn"] if name in PROJECTIONS[:4] else mlps) if name in targets else []
        ):
            layers = range(config["num_hidden_layers"])
            shapes.setdefault(shape, []).extend(f"layers.{i}.{block}.{name}" for i in layers)
    return shapes


def adapter_name(number: int) -> str:
    return f"adapter-{number}"


def llama_adapters(numbers: Iterable[int | None]) -> dict[str, Path]:
    """The rank-16 adapters of workload W that have these numbers."""
    names = [adapter_name(number) for number in sorted(set(numbers) - {None})]
    return write_adapters(ROOT / "llama-8b" / "adapters", LLAMA_8B, names)
