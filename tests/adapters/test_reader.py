"""The reader beyond the zoo: features in combination, and the forms that people bring."""

import json
import os
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from loramux import AdapterError
from loramux.adapters.peft import scaling
from loramux.adapters.peft.reader import read_adapter
from loramux.models.spec import EMBEDDING, HEAD, Site
from tests.adapters.reference import assert_same_deltas, logprobs, open_base, read
from tests.zoo import build_base, cached_zoo, edits, load_base, load_peft_model, save_random_adapter
from tests.zoo.bases import VOCAB
from tests.zoo.cases import ALL, FUSED, GATE_UP, IN, MARKED, OUT, QV, TIE, on
from tests.zoo.edits import add_tensors, drop, rename, set_config

GROWN, SHRUNK = {"vocab_size": VOCAB + 4}, {"vocab_size": VOCAB - 7}
NEW = [VOCAB + 2, VOCAB, 5, VOCAB + 1, VOCAB + 3]
Q = "model.layers.0.self_attn.q_proj"

COMBINATIONS = {
    "dora with saved biases": ("qwen2", ALL | {"use_dora": True, "bias": "all"}),
    "dora with rslora": ("phi3", ALL | {"use_dora": True, "use_rslora": True}),
    "lora_bias with saved biases": ("qwen2", {"lora_bias": True, "bias": "all"}),
    "lora_bias on a stacked module and the head": ("phi3", on("qkv_proj", OUT, lora_bias=True)),
    "dora on grown tables": ("llama", on(IN, OUT, use_dora=True) | GROWN),
    "dora on tied tables": ("granitemoe", on(IN, OUT, use_dora=True)),
    "tied head alone": ("llama_tied", on(OUT)),
    "tied head saved alone": ("llama_tied", {"modules_to_save": [OUT]}),
    "tied tables saved apart": ("llama_tied", {"modules_to_save": [IN, OUT]}),
    "tied and grown": ("llama_tied", GROWN),
    "tied and grown, with lora": ("llama_tied", on(IN) | GROWN),
    "tied and grown, with a saved head": ("llama_tied", {"modules_to_save": [OUT]} | GROWN),
    "tied and grown, saved together": ("llama_tied", {"modules_to_save": [IN]} | TIE | GROWN),
    "tied new trainable tokens": ("llama_tied", {"trainable_token_indices": NEW} | GROWN),
    "new trainable tokens": ("llama", {"trainable_token_indices": {IN: NEW, OUT: NEW}} | GROWN),
    "trainable head tokens": ("llama_tied", {"trainable_token_indices": {OUT: [8, 4]}}),
    "tied tokens alike": ("llama_tied", {"trainable_token_indices": {IN: [8, 4], OUT: [8, 4]}}),
    "tied tokens apart": ("llama_tied", {"trainable_token_indices": {IN: [8, 4], OUT: [9]}}),
    "shrunk": ("llama", SHRUNK),
    "shrunk and saved": ("llama", {"modules_to_save": [IN, OUT]} | SHRUNK),
    "shrunk with dora": ("llama", on(IN, OUT, use_dora=True) | SHRUNK),
    "activated, with lora_bias and the head": (
        "qwen2",
        on(*QV, OUT, lora_bias=True, alora_invocation_tokens=MARKED),
    ),
    "patterns on parameters": (
        "granitemoe",
        {
            "target_parameters": ["router.weight", *FUSED["target_parameters"]],
            "rank_pattern": {"down_proj": 3},
            "alpha_pattern": {"router.weight": 40, r"1\..*gate_up_proj": 5},
        },
    ),
}


def assert_matches_peft(base, adapter, vocab_size=VOCAB, disguise=None):
    token_ids = [20, 4, *MARKED, 5, vocab_size - 1, vocab_size - 3, 99]
    inputs = torch.tensor([token_ids])
    with torch.no_grad():
        reference = load_peft_model(base, adapter, vocab_size)
        expected = reference(input_ids=inputs).logits[0].log_softmax(-1)
        bare = load_base(base, vocab_size)(inputs).logits[0].log_softmax(-1)
    assert (expected - bare).abs().max() > 0.1
    if disguise:
        disguise(adapter)
    ours = logprobs(base, read(base, adapter), token_ids)
    torch.testing.assert_close(ours[:, :vocab_size], expected, atol=2e-4, rtol=0)
    assert not ours[:, vocab_size:].exp().any()


@pytest.mark.parametrize("name", COMBINATIONS)
def test_features_in_combination_match_peft(name, tmp_path):
    base_name, options = COMBINATIONS[name]
    base = cached_zoo().base(base_name)
    adapter = save_random_adapter(base, tmp_path, **options)
    assert_matches_peft(base, adapter, options.get("vocab_size", VOCAB))


@pytest.fixture(scope="module")
def square_base(tmp_path_factory):
    """Its experts' gate_up_proj is square, as in granite-3.1-1b-a400m."""
    return build_base("granitemoe", tmp_path_factory.mktemp("square"), intermediate_size=64)


TRANSFORMERS_4_GRANITE = edits.in_turn(
    edits.older_expert_layout,
    rename(r"experts\.lora", "input_linear.lora"),
    set_config(peft_version=None, target_parameters=["input_linear.weight"]),
)


@pytest.mark.parametrize(
    ("options", "disguise"),
    [
        (FUSED, set_config(peft_version="0.18.1")),
        (FUSED, edits.in_turn(edits.older_expert_layout, set_config(peft_version="0.22.0"))),
        ({"target_parameters": [GATE_UP]}, None),
        ({"target_parameters": [GATE_UP]}, edits.older_expert_layout),
        ({"target_parameters": [GATE_UP]}, TRANSFORMERS_4_GRANITE),
    ],
)
def test_square_experts_are_read_by_other_shapes_then_by_version(
    square_base, tmp_path, options, disguise
):
    adapter = save_random_adapter(square_base, tmp_path, **options)
    assert_matches_peft(square_base, adapter, disguise=disguise)


def test_square_experts_of_unknown_layout_are_refused(square_base, tmp_path):
    adapter = save_random_adapter(square_base, tmp_path, target_parameters=[GATE_UP])
    for version in (None, "0.19.1.dev0@abc", "nightly"):
        set_config(peft_version=version)(adapter)
        with pytest.raises(AdapterError, match=r"is square.*Set peft_version"):
            read(square_base, adapter)


def test_saved_tables_take_only_the_room_of_what_changed(copy_of):
    zoo = cached_zoo()
    base = zoo.base("llama")
    unchanged = read(base, zoo["embed_and_head_lora"].adapter)
    assert not unchanged.tables and not unchanged.token_rows
    grown = read(base, zoo["resized_vocab"].adapter)
    assert not grown.tables
    assert grown.token_rows[HEAD].token_ids.tolist() == [*range(VOCAB, VOCAB + 9)]
    assert read(base, zoo["saved_embeddings"].adapter).tables.keys() == {EMBEDDING, HEAD}

    changed = {}
    for path, site in (("model.embed_tokens", EMBEDDING), ("lm_head", HEAD)):
        table = changed[f"{path}.base_layer.weight"] = open_base(base).read(site).clone()
        table[[4, 99]] *= 2
    adapter = copy_of("dora_embeddings", add_tensors(changed))
    few = read(base, adapter)
    assert not few.tables and few.token_rows[EMBEDDING].token_ids.tolist() == [4, 99]
    assert_matches_peft(base, adapter)


def test_tables_of_a_much_smaller_vocabulary_are_another_models(tmp_path):
    base = build_base("llama", tmp_path, vocab_size=2000)
    with pytest.raises(AdapterError, match="vocabulary of 300 tokens, not 2,000"):
        read(base, cached_zoo()["saved_embeddings"].adapter)


def test_plain_adapter_is_read_in_its_own_dtype_without_the_bases_weights():
    class ConfigOnly:
        spec = open_base(cached_zoo().base("llama")).spec

    deltas = read_adapter(str(cached_zoo()["file_bf16"].adapter), ConfigOnly()).deltas.values()
    factors = [factor for delta in deltas for factor in (delta.a, delta.b)]
    assert {factor.dtype for factor in factors} == {torch.bfloat16}
    assert len({factor.untyped_storage().data_ptr() for factor in factors}) == 1


def misalign(content):
    """Early writers did not pad the header to a multiple of eight bytes."""
    length = int.from_bytes(content[:8], "little")
    return (length + 1).to_bytes(8, "little") + content[8:][:length] + b" " + content[8 + length :]


def add_unchanged_weight(folder):
    weight = open_base(cached_zoo().base("llama")).read(Site("q_proj", 0))
    add_tensors({f"{Q}.base_layer.weight": weight})(folder)


HARMLESS = {
    "null fields": set_config(rank_pattern=None, use_dora=None, task_type=None, bias=None),
    "a mirror as the base": set_config(base_model_name_or_path="unsloth/llama-3-8b-bnb-4bit"),
    "a whole number as a float": set_config(r=3.0),
    "an initialisation in capitals": set_config(init_lora_weights="Gaussian"),
    "types in lower case": set_config(peft_type="lora", task_type="causal_lm"),
    "a task of the trainer's own": set_config(task_type="TEXT_GENERATION"),
    "utf-16": edits.change_bytes(edits.CONFIG, lambda old: old.decode().encode("utf-16")),
    "another adapter name": rename(r"(lora_[AB])", r"\1.policy"),
    "wrappers": rename(r"^(.*layers\.\d\.)", r"module.\1_checkpoint_wrapped_module."),
    "a training aid": add_tensors({f"{Q}.lora_velora_embed": torch.ones(4)}),
    "an unchanged base weight": add_unchanged_weight,
    "an unpadded header": edits.change_bytes(edits.WEIGHTS, misalign),
    "mixed dtypes": edits.change_each(lambda old: old.double() if len(old) == 3 else old),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_difference_changes_nothing(name, copy_of):
    entry = cached_zoo()["rank_3"]
    changed = read(entry.base, copy_of("rank_3", HARMLESS[name]))
    assert_same_deltas(changed, read(entry.base, entry.adapter))


@pytest.mark.parametrize("base_name", ["llama", "llama_tied"])
def test_tinkers_name_for_the_head_means_the_head_alone(base_name, tmp_path):
    base = cached_zoo().base(base_name)
    adapter = save_random_adapter(base, tmp_path, **on(*QV, OUT))
    as_tinker = edits.in_turn(drop("base_layer"), rename(OUT, "model.unembed_tokens"))
    assert_matches_peft(base, adapter, disguise=as_tinker)


def test_large_half_precision_values_are_not_taken_for_infinity(copy_of):
    adapter = copy_of("rank_3", edits.change_each(lambda old: torch.full_like(old, 6e4).half()))
    assert read(cached_zoo().base("llama"), adapter).deltas[Site("q_proj", 0)].a[0, 0] == 6e4


def write_config(**fields):
    return lambda folder: (folder / edits.CONFIG).write_text(json.dumps(fields))


def move_file(old, new):
    def move(folder):
        (folder / new).parent.mkdir(exist_ok=True)
        (folder / old).rename(folder / new)

    return move


def pickle(change):
    def edit(folder):
        torch.save(change(load_file(folder / edits.WEIGHTS)), folder / edits.PICKLE)
        (folder / edits.WEIGHTS).unlink()

    return edit


def compress(folder):
    with zipfile.ZipFile(folder / edits.PICKLE, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(10**6))


def ones(*shape):
    return torch.ones(*shape)


def pair(path, lora_rank, outputs=128, inputs=128):
    a, b = ones(lora_rank, inputs), ones(outputs, lora_rank)
    return add_tensors({f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b})


ACTIVATED = set_config(alora_invocation_tokens=MARKED)
REFUSALS = [
    ("rank_3", move_file(edits.CONFIG, f"checkpoint-500/{edits.CONFIG}"), "one: checkpoint-500"),
    ("rank_3", move_file(edits.CONFIG, "config.json"), "a whole model"),
    ("rank_3", move_file(edits.WEIGHTS, "adapters.safetensors"), "MLX's format"),
    ("rank_3", write_config(lora_parameters={"rank": 8}), "an MLX config"),
    ("rank_3", write_config(config={}, model_class="Llama"), "an AdapterHub config"),
    ("rank_3", write_config(rank=3, alpha=16), "no peft_type"),
    ("rank_3", write_config(peft_type="LORA", r=3, alpha=16), "'alpha' but no 'lora_alpha'"),
    ("rank_3", edits.change_bytes(edits.CONFIG, lambda _: edits.LFS_POINTER), "git-lfs"),
    ("rank_3", edits.change_bytes(edits.CONFIG, lambda _: b"[" * 10**5), "not valid JSON"),
    ("rank_3", set_config(lora_alpha=None), "lora_alpha: "),
    ("rank_3", set_config(lora_alpha=float("nan")), "lora_alpha: "),
    ("rank_3", set_config(lora_alpha=1e300), "too large"),
    ("rank_3", set_config(use_rslora="perhaps"), "use_rslora: "),
    ("rank_3", set_config(init_lora_weights="pissa_niter_4"), "changed base"),
    ("rank_3", set_config(init_lora_weights="loftq"), "changed base"),
    ("rank_3", set_config(init_lora_weights="OLoRA"), "changed base"),
    ("rank_3", set_config(init_lora_weights="xavier"), "a method that loramux does not know"),
    ("rank_3", set_config(use_rslora="false"), "takes any text for true"),
    ("rank_3", set_config(use_bdlora={"nblocks": 2}), "use_bdlora"),
    ("rank_3", set_config(arrow_config={}), "arrow_config"),
    ("rank_3", set_config(rank_pattern={"(": 3}), "not a regex"),
    ("rank_3", set_config(rank_pattern={"((a{999}){999}){999}": 3}), "repeats too often"),
    ("rank_3", set_config(rank_pattern={"a" * 10**6: 3}), "over the limit"),
    ("rank_3", set_config(lora_bias=True), "no lora_B.bias"),
    ("rank_3", edits.change_each(lambda old: old.to(torch.int8)), "I8, not a float"),
    ("rank_3", edits.change_each(lambda old: old / 0), "NaN or infinity"),
    ("rank_3", pair(Q, 1025), "over the limit of 1024"),
    ("rank_3", pair("model.layers.0.self_attn.qkv_proj", 3, 192), "adapted twice"),
    ("rank_3", pair("model.layers.0.input_layernorm", 3), "no use for its lora_A"),
    ("rank_3", pair("model.layers.0.mlp.experts", 3), "not a module of the base"),
    ("keys_default", rename(r"(q_proj.*)default", r"\1other"), "mixes the adapters"),
    ("rank_3", add_tensors({f"{Q}.lora_A.default.weight": ones(3, 128)}), "two different lora_A"),
    ("rank_3", add_tensors({f"{Q}.weight": ones(128, 128)}), "saved whole and differs"),
    ("rank_3", add_tensors({f"{Q}.bias": ones(128)}), "where the base has none"),
    ("rank_3", add_tensors({"score.weight": ones(2, 128)}), r"1 of its 19 .*score\.weight"),
    ("rank_3", add_tensors({"v_head.summary.weight": ones(1, 128)}), "of a value model"),
    ("rank_3", rename(r"model\.layers", "model.text_model.layers"), "another class"),
    ("rank_3", rename("self_attn", "attention"), "another architecture"),
    ("mixtral_per_expert", rename(r"experts\.0\.", "experts."), "Tinker stacks"),
    ("rank_3", pickle(lambda tensors: {"state_dict": tensors}), "not a dict of tensors"),
    ("rank_3", pickle(lambda _: {Q: ones(1).expand(10**6, 10**6)}), "over the limit"),
    ("rank_3", pickle(lambda _: {Q: torch.empty(3, device="meta")}), "with values"),
    ("file_bin", edits.change_bytes(edits.PICKLE, lambda old: old[:-100]), "cut short"),
    ("file_bin", compress, "compressed"),
    ("dora_qwen2", set_config(use_dora=False), "has a lora_magnitude_vector"),
    ("dora_qwen2", set_config(lora_bias=True), "does not define use_dora together"),
    ("mixtral_experts", edits.in_turn(drop("attn"), set_config(use_dora=True)), "holds experts"),
    (
        "granitemoe_router",
        edits.in_turn(drop("attn"), set_config(lora_bias=True)),
        "no lora_B.bias",
    ),
    ("resized_vocab", drop("lm_head"), "lm_head has no rows for the 9 tokens"),
    ("trainable_tokens", set_config(trainable_token_indices=[9, 7]), "one row for each"),
    ("trainable_tokens", set_config(trainable_token_indices=[9, 7, 7]), "one row for each"),
    ("trainable_tokens", set_config(trainable_token_indices=[9, 7, 10**9]), "limit of"),
    ("trainable_tokens", drop("trainable"), "one row for each"),
    (
        "tied_embed_lora",
        add_tensors({"lm_head.weight": ones(VOCAB, 128)}),
        "differs from the embedding",
    ),
    (
        "tied_saved_ensured",
        add_tensors({"lm_head.weight": ones(VOCAB, 128)}),
        "to which it is tied",
    ),
    ("saved_norms", ACTIVATED, "comes with saved norms"),
    ("bias_all", ACTIVATED, "comes with saved biases"),
    ("trainable_tokens", ACTIVATED, "comes with a changed embedding"),
    ("tied_embed_lora", ACTIVATED, "comes with LoRA on the embedding"),
    ("mixtral_per_expert", ACTIVATED, "comes with LoRA on experts"),
    ("alora", set_config(alora_invocation_tokens=[VOCAB]), "outside the vocabulary"),
    ("alora", set_config(task_type=None), "never activates"),
]


@pytest.mark.parametrize(("name", "edit", "cause"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusal_names_the_cause(name, edit, cause, copy_of):
    with pytest.raises(AdapterError, match=cause):
        read(cached_zoo()[name].base, copy_of(name, edit))


def test_activated_lora_cannot_drop_tokens_which_would_come_back_before_its_invocation(tmp_path):
    base = cached_zoo().base("llama")
    save_random_adapter(base, tmp_path, lora_bias=True, alora_invocation_tokens=MARKED, **SHRUNK)
    with pytest.raises(AdapterError, match="comes with a smaller vocabulary"):
        read(base, tmp_path)


def test_a_pickle_cannot_run_code(copy_of, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    adapter = copy_of("rank_3", pickle(lambda tensors: tensors | {"extra": MakesAFolder()}))
    with pytest.raises(AdapterError, match="objects other than tensors"):
        read(cached_zoo().base("llama"), adapter)
    assert not (tmp_path / "made").exists()


def test_a_pattern_that_backtracks_without_end_is_cut_off(copy_of, monkeypatch):
    monkeypatch.setattr(scaling, "_MATCH_TIMEOUT_S", 0.05)
    adapter = copy_of("rank_3", set_config(alpha_pattern={r"(.|.|..)*\3\d": 1}))
    with pytest.raises(AdapterError, match="too long to match"):
        read(cached_zoo().base("llama"), adapter)
