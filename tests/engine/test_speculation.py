"""Speculative decoding on real models: the answers of plain decoding, in fewer steps."""

import itertools
import random
import shutil

import llguidance
import pytest
from peft import PeftModel

from loramux import SamplingParams
from loramux.engine.messages import Request
from loramux.engine.scheduling.drafting.speculator import Speculator
from loramux.errors import RequestError, SettingsError
from tests.engine.checks import GREEDY, TOLERANCE, assert_same, run_to_end, small_llm
from tests.engine.padding import pad_as_graphs_do
from tests.kernels.fixtures import gpu
from tests.zoo import cached_zoo, load_base
from tests.zoo.families import cached_family_zoo
from tests.zoo.medusa import guess, save_heads

PROMPT = list(range(20, 45))
LONG = GREEDY.model_copy(update={"max_tokens": 24})


def predicting(params, token_ids):
    return params.model_copy(update={"prediction": tuple(token_ids)})


def speculating(base, **settings):
    """Its steps overlap, as on a GPU."""
    llm = small_llm(base, **{"speculation": "always"} | settings)
    llm._engine.overlaps = True
    return llm


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Each name's folder, its heads, and the PEFT model whose hidden states those read."""
    zoo, root = cached_zoo(), tmp_path_factory.mktemp("heads")
    lora = next(each for each in zoo.matching("llama") if "head" in each.name)
    base = load_base(zoo.base("llama"))
    tuned = PeftModel.from_pretrained(load_base(zoo.base("llama")), lora.adapter)
    for name in ("lora", "both"):
        shutil.copytree(lora.adapter, root / name)
    return {
        "lora": (root / "lora", None, tuned),
        "both": (root / "both", save_heads(root / "both", base, 4), tuned),
        "second": (root / "second", save_heads(root / "second", base, 2, num_blocks=2), base),
        "first": (root / "first", save_heads(root / "first", base, version=1, pickled=True), base),
    }


@pytest.fixture(scope="module")
def folders(adapters):
    return {name: folder for name, (folder, _, _) in adapters.items()}


@pytest.fixture(scope="module")
def plain(folders):
    with small_llm(cached_zoo().base("llama"), adapters=folders) as llm:
        yield llm


@pytest.fixture(scope="module")
def fast(folders):
    with speculating(cached_zoo().base("llama"), adapters=folders, max_draft_tokens=5) as llm:
        yield llm


def draw_params(rng):
    options = dict(
        temperature=rng.choice([0.3, 1.0]),
        top_p=0.9,
        top_k=20,
        repetition_penalty=1.3,
        presence_penalty=0.5,
        frequency_penalty=-0.7,
        min_tokens=6,
        logit_bias={rng.randrange(100): 6},
        stop_token_ids=rng.sample(range(100), 8),
        stop=["e", "in"],
        prompt_logprobs=1,
    )
    chosen = dict(rng.sample(sorted(options.items()), rng.randint(0, 5)))
    fixed = dict(max_tokens=rng.randint(6, 30), seed=rng.getrandbits(32), logprobs=2, temperature=0)
    return SamplingParams(**fixed | chosen)


def is_tie(top):
    """Products round differently in a batch of another shape, which may break it either way."""
    first, second = top.values()
    return first - second < 2e-5


def assert_answers_as_plain(fast, plain, names, seed):
    rng = random.Random(seed)
    prompts = [[rng.randrange(10, 16) for _ in range(rng.randint(1, 40))] for _ in range(12)]
    params, names = [draw_params(rng) for _ in prompts], rng.choices(names, k=len(prompts))
    expected = plain.generate(prompts, params, names)
    for index, result in enumerate(expected):
        edits = ([[each]] * 12 + [[], [7], [each, 9]] for each in result.token_ids)
        edited = [token_id for choices in edits for token_id in rng.choice(choices)]
        params[index] = predicting(params[index], edited * (index % 3 > 0))
    results = fast.generate(prompts, params, names)
    for result, wanted in zip(results, expected, strict=True):
        if any(map(is_tie, wanted.top_logprobs)):
            continue
        assert_same(result, wanted)
        assert (result.text, result.finish_reason) == (wanted.text, wanted.finish_reason)
        for top, wanted_top in zip(result.top_logprobs, wanted.top_logprobs, strict=True):
            assert top == pytest.approx(wanted_top, abs=TOLERANCE)
    return results


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(each, marks=pytest.mark.slow) for each in range(2, 60))]
)
def test_any_sampling_and_any_drafter_give_the_answers_of_plain_decoding(fast, plain, seed):
    fast._engine.overlaps = seed % 4 > 0
    results = assert_answers_as_plain(fast, plain, [None, *plain.adapters], seed)
    assert sum(each.num_accepted_drafts for each in results) > 10
    assert sum(each.num_rejected_drafts for each in results) > 10


@pytest.mark.parametrize(
    "family",
    ["gemma3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gemma4_e", "gpt_oss"))],
)
def test_drafts_survive_windows_padding_and_preemption(family, monkeypatch):
    pad_as_graphs_do(monkeypatch)
    entry = cached_family_zoo(family).matching(family)[0]
    adapters = {"a": entry.adapter}
    with (
        small_llm(entry.base, adapters=adapters) as plain,
        speculating(entry.base, adapters=adapters) as fast,
    ):
        engine, step, calls = fast._engine, fast._engine.step, itertools.count(1)

        def step_and_preempt():
            outputs = step()
            if next(calls) % 7 == 0:  # with drafts in flight
                engine._scheduler.preempt_all()
            return outputs

        monkeypatch.setattr(engine, "step", step_and_preempt)
        assert_answers_as_plain(fast, plain, [None, "a"], seed=0)
        counters = engine.status().counters
        assert counters.accepted_draft_tokens and counters.preemptions


def test_a_recurrent_model_declines_drafts():
    entry = cached_family_zoo("lfm2").matching("lfm2")[0]
    prompt, expected = entry.prompts[0].token_ids, entry.prompts[0].base_reference
    with speculating(entry.base) as llm:
        (result,) = llm.generate(prompt, predicting(GREEDY, expected.token_ids))
    assert_same(result, expected)
    assert result.num_accepted_drafts == result.num_rejected_drafts == 0


def test_a_true_prediction_takes_a_step_for_each_chain(fast, plain):
    (expected,) = plain.generate(PROMPT, LONG)
    fast._engine.overlaps, before = True, fast._engine.status().counters.steps
    (result,) = fast.generate(PROMPT, predicting(LONG, expected.token_ids))
    assert fast._engine.status().counters.steps - before <= 6
    assert (result.num_accepted_drafts, result.num_rejected_drafts) == (19, 0)
    with pytest.raises(RequestError, match="prediction holds the token 99999"):
        fast.generate(PROMPT, predicting(LONG, [99999]))


def test_a_grammar_judges_each_draft_and_a_resumed_stream_goes_on_drafting(fast, plain):
    grammar = llguidance.LLMatcher.grammar_from_regex(r"([0-9]{3}-[a-f]{2};){3}")
    params = SamplingParams(max_tokens=40, temperature=1, seed=5)

    def run(llm, **fields):
        request = Request(id="r", prompt_token_ids=PROMPT, params=params, grammar=grammar, **fields)
        llm._engine.add(request)
        return run_to_end(llm._engine)["r"]

    expected = [output.token_id for output in run(plain)]
    fast._engine.overlaps, predicted = True, (*expected[:9], 5, *expected[10:], 7, 7)
    for done in (0, 4):
        outputs = run(fast, predicted_token_ids=predicted, generated_token_ids=expected[:done])
        assert [output.token_id for output in outputs] == expected[done:]
        assert sum(output.was_drafted for output in outputs) > len(outputs) / 2
        assert outputs[-1].finish_reason == "stop"


def assert_heads_guess_as_their_authors_do(llm, adapters, monkeypatch, max_tokens):
    """A sequence's prompt tells its adapter. That of "lora" has the default heads."""
    seen, settle, names = [], Speculator.settle, list(adapters)

    def spy(self, attempt, verdict, *rest):
        outputs = settle(self, attempt, verdict, *rest)
        if not outputs[-1].is_last:
            seen.append((attempt.sequence.token_ids[:-1], verdict.guesses))
        return outputs

    monkeypatch.setattr(Speculator, "settle", spy)
    prompts = [[10 + index, 30, 31] for index in range(len(names))]
    params = GREEDY.model_copy(update={"max_tokens": max_tokens})
    truths = [each.token_ids for each in llm.generate(prompts, params, names)]
    llm.generate(prompts, [predicting(params, each) for each in truths], names)
    assert len(seen) >= 2 * len(names)
    for token_ids, guesses in seen:
        _, tensors, model = adapters[names[token_ids[0] - 10]]
        assert (
            guesses == guess(model, tensors or adapters["second"][1], token_ids).argmax(1).tolist()
        )


@pytest.mark.parametrize("num_shards", [1, 2])
def test_heads_of_every_form_run_in_one_batch(
    adapters, folders, num_shards, monkeypatch, shards_in_threads
):
    settings = dict(medusa=folders["second"], tensor_parallel=num_shards, adapters=folders)
    with speculating(cached_zoo().base("llama"), **settings) as llm:
        assert_heads_guess_as_their_authors_do(llm, adapters, monkeypatch, max_tokens=10)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_kernels_verify_and_guess_alike(adapters, folders, monkeypatch):
    monkeypatch.setattr("loramux.engine.worker.shard.select_kernels", lambda *_: gpu)
    pad_as_graphs_do(monkeypatch)
    with speculating(cached_zoo().base("llama"), medusa=folders["second"], adapters=folders) as llm:
        assert_heads_guess_as_their_authors_do(llm, adapters, monkeypatch, max_tokens=4)


def test_default_heads_must_be_heads_and_be_used(folders):
    base = cached_zoo().base("llama")
    with pytest.raises(SettingsError, match="medusa has no medusa_lm_head"):
        speculating(base, medusa=folders["lora"])
    with pytest.raises(SettingsError, match="no effect while speculation is off"):
        small_llm(base, medusa=folders["first"], speculation="off")


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_an_answer_guides_later_ones_only_where_prefixes_are_shared(prefix_cache):
    with speculating(cached_zoo().base("llama"), prefix_cache=prefix_cache) as llm:
        first, second = (llm.generate([PROMPT], LONG)[0] for _ in range(2))
    assert (second.num_accepted_drafts > first.num_accepted_drafts) == prefix_cache
