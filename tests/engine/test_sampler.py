"""Sampling options, each against the reference model's logits and the option's definition."""

import json
import shutil

import llguidance
import pytest
import torch

from loramux import RequestError, SamplingParams
from loramux.engine.messages import Request
from tests.engine.checks import TOLERANCE, run_to_end, small_llm
from tests.zoo import cached_zoo, load_base

PROMPT = [20, 21, 22, 23, 20, 21]
EOS = 2


@pytest.fixture(scope="module")
def llm():
    with small_llm(cached_zoo().base("llama")) as llm:
        llm._engine.overlaps = True
        yield llm


@pytest.fixture(scope="module")
def logits_of():
    model = load_base(cached_zoo().base("llama")).requires_grad_(False)
    return lambda token_ids: model(torch.tensor([token_ids])).logits[0]


def test_bias_and_penalties_follow_their_definitions(llm, logits_of):
    favoured = dict.fromkeys((20, 21, 30, 31), 14.0)
    options = [
        dict(logit_bias=favoured),
        dict(logit_bias=favoured, repetition_penalty=1.6),
        dict(logit_bias=favoured, presence_penalty=2),
        dict(logit_bias=favoured, frequency_penalty=2),
        {},
    ]
    params = [SamplingParams(max_tokens=30, temperature=0, ignore_eos=True, **o) for o in options]
    results = llm.generate([PROMPT] * len(params), params)
    assert len({tuple(result.token_ids) for result in results}) == len(params)

    for option, result in zip(params, results, strict=True):
        steps = logits_of(PROMPT + result.token_ids)[len(PROMPT) - 1 : -1]
        for step, logits in enumerate(steps):
            output, penalty = result.token_ids[:step], option.repetition_penalty or 1
            for token_id, bias in option.logit_bias.items():
                logits[token_id] += bias
            for token_id in {*PROMPT, *output}:
                logits[token_id] *= 1 / penalty if logits[token_id] > 0 else penalty
            for token_id in set(output):
                logits[token_id] -= option.presence_penalty
                logits[token_id] -= option.frequency_penalty * output.count(token_id)
            assert result.token_ids[step] == logits.argmax()


@pytest.mark.parametrize(
    "options", [dict(top_k=3), dict(top_p=0.2), dict(min_p=0.4), dict(top_k=6, top_p=0.6)], ids=str
)
def test_filters_keep_exactly_the_tokens_that_they_should(llm, logits_of, options):
    probabilities, tokens = (logits_of(PROMPT)[-1] / 5).softmax(0).sort(descending=True)
    kept = probabilities[probabilities >= options.get("min_p", 0) * probabilities[0]]
    kept = kept[: options.get("top_k")]
    count = int((kept.cumsum(0) - kept < options.get("top_p", 2) * kept.sum()).sum())
    params = [SamplingParams(max_tokens=1, temperature=5, seed=i, **options) for i in range(300)]
    drawn = {result.token_ids[0] for result in llm.generate([PROMPT] * 300, params)}
    assert count > 1 and drawn == set(tokens[:count].tolist())


def test_a_seed_gives_one_answer_in_any_batch_and_after_a_restart(llm):
    params = SamplingParams(max_tokens=20, temperature=3, seed=-7, ignore_eos=True)
    unseeded = SamplingParams(max_tokens=20, temperature=3, ignore_eos=True)
    (alone,) = llm.generate(PROMPT, params)
    first, second, batched = llm.generate([PROMPT] * 3, [unseeded, unseeded, params])
    assert batched.token_ids == alone.token_ids
    assert first.token_ids != second.token_ids

    earlier = tuple(alone.token_ids[:8])
    llm._engine.add(
        Request(id="r", prompt_token_ids=PROMPT, params=params, generated_token_ids=earlier)
    )
    assert [output.token_id for output in run_to_end(llm._engine)["r"]] == alone.token_ids[8:]


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [
        (dict(logit_bias={EOS: 100}), 1, "stop"),
        (dict(logit_bias={EOS: 100}, min_tokens=4), 5, "stop"),
        (dict(logit_bias={EOS: 100}, ignore_eos=True), 9, "length"),
        (dict(logit_bias={50: 100}, ignore_eos=True, stop_token_ids=[50]), 1, "stop"),
    ],
)
def test_stop_tokens(llm, options, length, reason):
    (result,) = llm.generate(PROMPT, SamplingParams(max_tokens=9, temperature=0, **options))
    assert (len(result.token_ids), result.finish_reason) == (length, reason)


def test_logprobs_are_the_models_own_for_a_chunked_prompt_and_its_output(llm, logits_of):
    prompt = list(range(10, 160))
    options = dict(temperature=2, logit_bias={77: 8}, seed=0, ignore_eos=True)
    llm.generate(prompt, SamplingParams(max_tokens=1))  # a cached prefix has no logits
    (result,) = llm.generate(
        prompt, SamplingParams(max_tokens=4, logprobs=3, prompt_logprobs=3, **options)
    )
    tokens = prompt + result.token_ids
    reported = [
        *result.prompt_logprobs[1:],
        *zip(result.logprobs, result.top_logprobs, strict=True),
    ]
    expected = logits_of(tokens)[:-1].log_softmax(1)
    assert result.prompt_logprobs[0] is None
    for token_id, (logprob, top), row in zip(tokens[1:], reported, expected, strict=True):
        assert logprob == pytest.approx(float(row[token_id]), abs=TOLERANCE)
        assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=TOLERANCE)
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=TOLERANCE)


def test_the_generation_config_supplies_defaults_and_stop_tokens(llm, tmp_path):
    (greedy,) = llm.generate(PROMPT, SamplingParams(max_tokens=6, temperature=0))
    base = shutil.copytree(cached_zoo().base("llama"), tmp_path / "base")
    defaults = {"temperature": 50.0, "top_k": 1, "eos_token_id": [EOS, greedy.token_ids[2]]}
    (base / "generation_config.json").write_text(json.dumps(defaults))
    with small_llm(base, cuda_graphs=False) as other:
        params = [SamplingParams(max_tokens=6), SamplingParams(max_tokens=6, top_k=0, seed=0)]
        defaulted, overridden = other.generate([PROMPT] * 2, params)
    assert defaulted.token_ids == greedy.token_ids[:3]
    assert overridden.token_ids[:2] != greedy.token_ids[:2]


def test_only_an_adapters_own_requests_can_sample_its_new_tokens(llm):
    llm.load_adapters({name: cached_zoo()[name].adapter for name in ("resized_vocab", "rank_3")})
    params = SamplingParams(max_tokens=200, temperature=100, seed=0, ignore_eos=True, logprobs=128)
    grown, *others = llm.generate([PROMPT] * 3, params, ["resized_vocab", "rank_3", None])
    assert max(grown.token_ids) >= 300
    for result in others:
        assert max(max(top) for top in result.top_logprobs) < 300 > max(result.token_ids)
    with pytest.raises(RequestError, match="token 305, outside the vocabulary of 300"):
        llm.generate([305], params, "rank_3")


def test_a_grammar_binds_its_own_request_only_and_survives_a_restart(llm):
    grammar = llguidance.LLMatcher.grammar_from_regex(r"[0-9]{5}-(yes|no)")
    params = SamplingParams(max_tokens=20, temperature=2, seed=1)
    (free,) = llm.generate(PROMPT, params)

    def run(**requests):
        for name, fields in requests.items():
            llm._engine.add(Request(id=name, prompt_token_ids=PROMPT, params=params, **fields))
        return run_to_end(llm._engine)

    outputs = run(bound=dict(grammar=grammar), free={}, bad=dict(grammar="start: missing"))
    bound = [output.token_id for output in outputs["bound"]]
    digits, answer = llm._tokenizer.decode(bound).split("-")
    assert digits.isdigit() and len(digits) == 5 and answer in ("yes", "no")
    assert [output.token_id for output in outputs["free"]] == free.token_ids
    assert isinstance(outputs["bad"][0].error, RequestError)
    resumed = run(again=dict(grammar=grammar, generated_token_ids=tuple(bound[:3])))["again"]
    assert [output.token_id for output in resumed] == bound[3:]


def test_a_grammar_that_fails_midway_is_an_error_and_not_a_stop(llm):
    grammar = llguidance.LLMatcher.grammar_from_regex("[0-9]{3,}")
    params = SamplingParams(max_tokens=20, temperature=0, logit_bias={EOS: 100})
    engine = llm._engine
    for name in ("whole", "broken"):
        engine.add(Request(id=name, prompt_token_ids=PROMPT, params=params, grammar=grammar))
    engine._sequences["broken"].constraint.compiled.matcher.consume_token(EOS)
    outputs = run_to_end(engine)
    assert [output.finish_reason for output in outputs["whole"]] == [None] * 3 + ["stop"]
    assert "grammar cannot be followed" in str(outputs["broken"][-1].error)


def test_own_stop_tokens_wait_for_the_grammar_and_index_no_new_vocabulary(llm, monkeypatch):
    monkeypatch.setattr(llguidance, "LLTokenizer", None)
    grammar = llguidance.LLMatcher.grammar_from_regex("[0-9]{3,}")
    seven, letter = (llm._tokenizer.encode(text)[-1] for text in "7x")
    for stop in (seven, letter):
        params = SamplingParams(temperature=0, logit_bias={stop: 100}, stop_token_ids=[stop])
        llm._engine.add(Request(id="a", prompt_token_ids=PROMPT, params=params, grammar=grammar))
        *digits, last = run_to_end(llm._engine)["a"]
        assert len(digits) == 3 and llm._tokenizer.decode([d.token_id for d in digits]).isdigit()
        assert (last.token_id, last.finish_reason) == (stop, "stop")


@pytest.mark.parametrize(
    "options",
    [
        dict(temperature=0.7),
        dict(temperature=1.3, top_k=9, top_p=0.8, repetition_penalty=1.4),
        dict(temperature=0.9, min_p=0.1),
        dict(temperature=0, top_p=0.1, repetition_penalty=1.4),
    ],
    ids=str,
)
def test_processed_logprobs_are_those_that_transformers_samples_from(options):
    base, params = cached_zoo().base("llama"), SamplingParams(max_tokens=4, logprobs=20, **options)
    with small_llm(base, logprobs_mode="processed_logprobs") as llm:
        result, _ = llm.generate(
            [PROMPT, PROMPT], [params, SamplingParams(max_tokens=4, top_p=0.5)]
        )
    model = load_base(base)
    theirs = dict(top_k=None, do_sample=True) | options
    if not options["temperature"]:
        theirs = dict(do_sample=False, repetition_penalty=options["repetition_penalty"])
    for index, token_id in enumerate(result.token_ids):
        inputs = torch.tensor([PROMPT + result.token_ids[:index]])
        (scores,) = model.generate(
            inputs, max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **theirs
        ).scores
        logprobs = scores[0].log_softmax(0)
        top = {i: float(logprobs[i]) for i in logprobs.topk(20).indices.tolist()}
        finite = {i: each for i, each in top.items() if each > -torch.inf}
        assert result.top_logprobs[index] == pytest.approx(finite, abs=TOLERANCE)
        assert result.logprobs[index] == pytest.approx(float(logprobs[token_id]), abs=TOLERANCE)
