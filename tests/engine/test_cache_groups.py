"""What windows and recurrent states cost in the pool, at the shapes of published models."""

import random

import pytest
import torch

from loramux.models.families import parse_spec
from loramux.models.layout import ShardLayout
from loramux.models.pages import PAGE_TOKENS
from loramux.models.parallel import TensorParallel
from tests.engine.simulation import VOCAB_SIZE, Simulation, adapter, make_request

GEMMA3 = dict(
    model_type="gemma3_text", num_attention_heads=16, num_key_value_heads=8, sliding_window=1024
)
GEMMA3_12B = GEMMA3 | dict(num_hidden_layers=48)
GEMMA4_12B = GEMMA3_12B | dict(
    model_type="gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=1
)
QWEN3_5_9B = dict(model_type="qwen3_5_text")


def lay_out(config):
    """The cache's shape, and the bytes of a page."""
    page = ShardLayout(parse_spec(config), TensorParallel()).page
    return page.describe(torch.bfloat16), 2 * page.count_elements(torch.bfloat16)


def simulate(config, num_pages=20_000):
    cache, _ = lay_out(config)
    sizes = dict(max_batch_tokens=2048, page_tokens=PAGE_TOKENS, cache=cache)
    return Simulation({"a": adapter(), "b": adapter()}, num_pages, **sizes)


def draw_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def ask(simulation, prompt, max_tokens=1, version="a"):
    """The answer, and how many of the prompt's tokens were not computed."""
    name = str(len(simulation.outputs))
    simulation.add(make_request(name, prompt, max_tokens, version))
    simulation.drain()
    return simulation.tokens(name), simulation.outputs[name][0].num_cached_tokens


@pytest.mark.parametrize(
    ("config", "groups", "state_pages", "page_kib"),
    [
        (dict(model_type="llama", num_key_value_heads=8), [(0, 1)], 0, 2048),
        (GEMMA3_12B, [(1024, 5), (0, 1)], 0, 1024),
        (GEMMA3 | dict(num_hidden_layers=62), [(1024, 11), (0, 2)], 0, 640),
        (GEMMA4_12B, [(1024, 20), (0, 1)], 0, 256),
        (QWEN3_5_9B, [(0, 1)], 102, 512),
    ],
)
def test_pages_are_the_largest_that_every_group_nearly_fills(config, groups, state_pages, page_kib):
    assert lay_out(config) == ((tuple(groups), state_pages), page_kib * 1024)


@pytest.mark.slow
def test_a_long_gemma_sequence_never_holds_a_quarter_of_what_whole_layers_would():
    simulation, held = simulate(GEMMA3_12B), []
    simulation.add(make_request("long", draw_tokens(31_980), 20))
    while simulation.engine.has_work:
        simulation.step()
        held.append(simulation.engine.status().kv_pages)
    whole = 32_000 // PAGE_TOKENS * 6
    assert max(held) < whole / 4
    assert min(held[-5:-3]) < whole / 5  # while it decodes


def test_a_prompt_longer_than_the_pool_could_keep_whole_runs_and_its_end_is_cached():
    simulation, prompt = simulate(GEMMA3_12B, num_pages=1700), draw_tokens(8000)
    answer, _ = ask(simulation, prompt)
    assert ask(simulation, [*prompt, *answer, 1, 2])[1] == 8000
    assert simulation.counters.preemptions == 0


def test_a_second_turn_resumes_from_a_snapshot_of_its_own_adapter():
    simulation, prompt = simulate(QWEN3_5_9B), draw_tokens(7900)
    answer, _ = ask(simulation, prompt, max_tokens=100)
    assert ask(simulation, prompt + answer + [1] * 50)[1] == 7936
    # As when a template drops the answer's reasoning, and the prompt's last tokens with it.
    assert ask(simulation, prompt[:-4] + draw_tokens(50, seed=1))[1] == 7872
    assert ask(simulation, prompt + answer, version="b")[1] == 0


def test_a_long_answer_keeps_one_snapshot():
    simulation = simulate(QWEN3_5_9B)
    ask(simulation, [1], max_tokens=400)
    assert simulation.prefixes.num_idle == 400 // PAGE_TOKENS + 102


def test_a_shared_system_prompt_gets_a_snapshot_once_a_second_request_shows_it():
    simulation, system = simulate(QWEN3_5_9B), draw_tokens(1000)
    cached = [ask(simulation, system + draw_tokens(300, seed))[1] for seed in (1, 2, 3)]
    assert cached == [0, 0, 992]


def test_a_snapshot_that_leaves_no_room_to_restore_it_is_given_up():
    simulation, prompt = simulate(QWEN3_5_9B, num_pages=330), draw_tokens(200)
    ask(simulation, prompt)
    assert ask(simulation, prompt)[1] == 176
    answer, num_cached = ask(simulation, prompt + draw_tokens(2500))
    assert (len(answer), num_cached) == (1, 0)
