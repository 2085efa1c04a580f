"""Who guesses what, and when a guess gets a row."""

import dataclasses

import pytest

from loramux.adapters.weights import HeadsShape
from loramux.engine.scheduling.drafting import drafters
from loramux.engine.scheduling.drafting.policy import DraftLimits, share_rows
from tests.engine.simulation import Simulation, adapter, answer_alone, make_request

AUTO = DraftLimits(max_draft_tokens=4)
ROOMY = dict(num_pages=4000, max_sequences=200, max_batch_tokens=512, page_tokens=4)


def guessed(drafter, text, count=4):
    guess = drafter.guess(text, count)
    return guess and drafters.as_text(guess.token_ids)


def test_own_ngrams_follow_the_longest_match_and_go_round_a_loop():
    assert guessed(drafters.OwnNgrams(), "red fox, old fix, red f") == "ox, "
    assert guessed(drafters.OwnNgrams(), "xabab", 5) == "ababa"
    assert guessed(drafters.OwnNgrams(), "abcd") is None


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("", "the "),
        ("the quiXk", " bro"),
        ("the quick and sly bro", "wn f"),
        ("the quick fox", " and"),
        ("the quick brown fox and th", "e do"),
        ("the quick brown fox and the dog", None),
    ],
)
def test_a_prediction_finds_its_place_again(written, expected):
    drafter = drafters.Prediction(map(ord, "the quick brown fox and the dog"), num_prompt_tokens=2)
    for length in range(len(written) + 1):
        last = guessed(drafter, "P:" + written[:length])
    assert last == expected


def test_earlier_answers_are_bounded_and_end_where_they_ended(monkeypatch):
    monkeypatch.setattr(drafters, "_MOST_TOKENS", 1000)
    monkeypatch.setattr(drafters, "_MOST_TOKENS_OF_AN_OWNER", 400)
    answers = drafters.Answers()
    for number in range(200):
        answers.add(number // 50, list(map(ord, f"a secret, and then: answer {number}")), 20)
    assert answers.num_tokens == 800 and not answers.of(1) and "secret" not in answers.of(3)
    assert guessed(drafters.EarlierAnswers(answers, 3), "then: answer 17", 9) == "9"


@pytest.mark.parametrize(
    "other", [{}, {"tenant": "b"}, {"cache_salt": "s"}, {"version": "w"}], ids=str
)
def test_answers_guide_only_their_own_tenant_salt_and_version(other):
    def count_accepted(earlier):
        simulation = Simulation({"v": adapter(), "w": adapter()}, drafts=AUTO, **ROOMY)
        for request in (*earlier, make_request("second", [1, 2, 3], 40, "v")):
            simulation.add(request)
            simulation.drain()
        return [output[-2:] for output in simulation.outputs["second"]]

    first = make_request("first", [1, 2, 3], 40, **{"version": "v"} | other)
    assert (count_accepted([first]) == count_accepted([])) == bool(other)


@pytest.fixture
def no_ngrams(monkeypatch):
    """Among the simulation's seven tokens, they are often right by chance."""
    monkeypatch.setattr(drafters, "_find_ending", lambda *_: (0, 0))


def run(num_requests, is_right, heads=None):
    adapters = {"v": adapter(heads=heads)._replace(vocab_size=10)}
    simulation = Simulation(adapters, drafts=AUTO, **ROOMY)
    request = make_request("r", [1, 2], 200 if num_requests == 1 else 6, "v")
    truth = answer_alone(request, adapters)
    predicted = tuple(truth if is_right else [9] * len(truth))
    for name in map(str, range(num_requests)):
        simulation.add(dataclasses.replace(request, id=name, predicted_token_ids=predicted))
    simulation.drain()
    return simulation


def test_auto_drafts_while_guesses_hold_and_rows_are_spare(no_ngrams):
    assert run(1, is_right=True).counters.steps < 50
    assert run(200, is_right=True).counters.draft_tokens == 0
    assert 0 < run(1, is_right=False).counters.draft_tokens < 12


def test_auto_runs_heads_that_cost_more_than_they_gain_only_for_trials(no_ngrams):
    def share_with_heads(num_weights):
        plans = run(1, is_right=False, heads=HeadsShape(3, 1, False, num_weights)).plans
        return sum(any(draft.heads_slot for draft in plan.drafts) for plan in plans) / len(plans)

    assert share_with_heads(0) > 0.8 and 0 < share_with_heads(10) < 0.05


def test_rows_go_to_the_likeliest_and_cost_more_among_experts():
    offers = [(0.9, 4), (0.5, 4), (0.1, 4)]
    assert share_rows(offers, 3, 100, AUTO) == [4, 2, 0]
    assert share_rows(offers, 3, 3, AUTO) == [3, 0, 0]
    sparse = dataclasses.replace(AUTO, expert_weights=30, expert_density=1 / 16)
    assert share_rows([(0.4, 4)], 1, 100, sparse) == [0] != share_rows([(0.4, 4)], 1, 100, AUTO)
