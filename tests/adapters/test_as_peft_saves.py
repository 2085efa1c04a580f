"""What PEFT loads, the reader loads with the same answer, or refuses for a cause that is true.

The options and the way of saving are drawn at random, and PEFT or transformers writes each folder.
"""

import copy
import random
import re
import warnings

import peft
import pytest
import torch

from loramux import AdapterError
from tests.adapters.reference import logprobs, read
from tests.zoo import BASES, cached_zoo, edits, load_base, load_peft_model
from tests.zoo.bases import VOCAB, seeded
from tests.zoo.cases import DOWN, GATE_UP, IN, MARKED, OUT

EXPERT_BASES = ("mixtral", "qwen3_moe", "granitemoe")
TIED_BASES = ("llama_tied", "granitemoe")
CHOICES = {
    "use_rslora": [True],
    "use_dora": [True],
    "lora_bias": [True],
    "bias": ["all", "lora_only"],
    "init_lora_weights": [False, "gaussian", "Gaussian", "GAUSSIAN", "orthogonal", "OLoRA"],
    "rank_pattern": [{"o_proj": 6}, {r"1\..*_proj": 2, "down_proj": 10}],
    "alpha_pattern": [{"o_proj": 5.5}, {"^model.layers.0.*": 30, OUT: 3}],
    "exclude_modules": [["model.layers.0.self_attn.o_proj"]],
    "modules_to_save": [[OUT], [IN], [IN, OUT], ["norm"], ["input_layernorm"], ["mlp"]],
    "trainable_token_indices": [[9, 7], {IN: [8], OUT: [5, 4]}],
    "ensure_weight_tying": [True],
    "alora_invocation_tokens": [MARKED],
    "task_type": [None],
}
TARGETS = [
    "all-linear",
    ["o_proj"],
    ["o_proj", OUT],
    ["o_proj", IN],
    ["o_proj", IN, OUT],
    r".*\.1\.self_attn\..*_proj",
]


def has(options, field, name):
    return name in (options.get(field) or ())


def adapts_experts(base, options):
    return base in EXPERT_BASES and (
        "target_parameters" in options or options["target_modules"] == "all-linear"
    )


def acts_before_invocation(base, options):
    saved = {"bias", "modules_to_save", "trainable_token_indices", "vocab_size"} & options.keys()
    return saved or IN in options["target_modules"] or adapts_experts(base, options)


TRUE_CAUSES = {
    "changed base": lambda _, options: options.get("init_lora_weights") == "OLoRA",
    "saved whole": lambda base, options: (
        has(options, "modules_to_save", "mlp")
        or (base in TIED_BASES and "trainable_token_indices" in options)
    ),
    "both LoRA and trainable tokens": lambda base, options: (
        base in TIED_BASES and OUT in options["target_modules"]
    ),
    "has no rows for": lambda _, options: (  # PEFT then saves only the table that has LoRA
        (IN in options["target_modules"]) != (OUT in options["target_modules"])
    ),
    "never activates": lambda _, options: options["task_type"] is None,
    "would act before them": acts_before_invocation,
    "use_dora together": lambda _, options: "use_dora" in options,
    "with use_dora or lora_bias": adapts_experts,
    "lora_bias on added tokens": lambda _, options: {"lora_bias", "vocab_size"} <= options.keys(),
}
"""Each refusal that PEFT's own folders may meet, and when it is true."""


def draw(rng):
    base = rng.choice(list(BASES))
    options = {"r": rng.choice([2, 4, 8]), "lora_alpha": rng.choice([1, 16, 0.5, -4])}
    options |= {"target_modules": rng.choice(TARGETS), "task_type": "CAUSAL_LM"}
    options |= {name: rng.choice(CHOICES[name]) for name in CHOICES if rng.random() < 0.16}
    if base in EXPERT_BASES and rng.random() < 0.5:
        options["target_parameters"] = rng.choice([[GATE_UP], [DOWN], [DOWN, GATE_UP]])
    if rng.random() < 0.15:
        options["vocab_size"] = VOCAB + rng.choice([3, -5])
    return base, options, rng.choice(SAVERS)


def train(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=0.05)


def by_peft(model, config, folder, name="default", dtype=torch.float32, **options):
    model = peft.get_peft_model(model, config, adapter_name=name)
    train(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype) if weight.requires_grad else weight.data
    model.save_pretrained(folder, **options)
    return folder if name == "default" else folder / name


def under_a_name(*given):
    return by_peft(*given, name="policy")


def in_bfloat16(*given):
    return by_peft(*given, dtype=torch.bfloat16)


def pickled(*given):
    return by_peft(*given, safe_serialization=False)


def with_embeddings(*given):
    return by_peft(*given, save_embedding_layers=True)


def by_transformers(model, config, folder):
    model.add_adapter(config)
    train(model)
    model.save_pretrained(folder)
    return folder


SAVERS = [by_peft, under_a_name, in_bfloat16, pickled, with_embeddings, by_transformers]


def check(seed, folder):
    """Returns what became of the case."""
    base_name, options, save = case = draw(random.Random(seed))
    base, vocab_size = cached_zoo().base(base_name), options.get("vocab_size", VOCAB)
    fields = {name: value for name, value in options.items() if name != "vocab_size"}
    token_ids = [20, 4, *MARKED, 5, vocab_size - 1, 99]
    try:
        with seeded(seed), warnings.catch_warnings(action="ignore"), torch.no_grad():
            config = peft.LoraConfig(**copy.deepcopy(fields))
            adapter = save(load_base(base, vocab_size), config, folder)
            logits = load_peft_model(base, adapter, vocab_size)(input_ids=torch.tensor([token_ids]))
    except (ValueError, TypeError, RuntimeError, AttributeError, KeyError, UserWarning):
        return "not PEFT's"  # it does not make, save or load this combination
    try:
        weights = read(base, adapter)
    except AdapterError as error:
        causes = [is_true for words, is_true in TRUE_CAUSES.items() if words in error.message]
        assert any(is_true(base_name, options) for is_true in causes), (seed, case, error)
        return "refused"
    ours, theirs = logprobs(base, weights, token_ids), logits.logits[0].log_softmax(-1)
    assert (ours[:, :vocab_size] - theirs).abs().max() < 2e-4, (seed, case)
    return "served"


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 1000), marks=pytest.mark.slow)], ids=str
)
def test_what_peft_loads_is_served_exactly_or_refused_truly(seeds, tmp_path):
    outcomes = [check(seed, tmp_path / str(seed)) for seed in seeds]
    assert outcomes.count("served") > len(seeds) / 2 and "refused" in outcomes


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (lambda model: peft.get_peft_model(model, lora()), "wrapped twice"),
        (lambda model: model.model, "the bare decoder"),
    ],
    ids=["twice", "decoder"],
)
def test_a_wrapped_model_is_told_from_another_base_and_the_remedy_works(wrap, cause, tmp_path):
    base = cached_zoo().base("llama")
    model = peft.get_peft_model(wrap(load_base(base)), lora())
    model.save_pretrained(tmp_path)
    with pytest.raises(AdapterError, match=cause) as refusal:
        read(base, tmp_path)
    old, *new = re.findall(r"'([\w.]+)'", refusal.value.message)
    edits.rename(f"^{old}", "".join(new))(tmp_path)
    assert len(read(base, tmp_path).deltas) == 3


def lora():
    return peft.LoraConfig(target_modules=["q_proj"])
