"""Nobody is starved, stalled or spoilt when there are more adapters than the pool holds."""

import shutil

import pytest

from loramux import AdapterError
from loramux.adapters.ref import AdapterRef
from loramux.engine.messages import Request
from tests.engine.checks import GREEDY, assert_same, run_to_end, small_llm
from tests.engine.simulation import Simulation, adapter, make_request
from tests.zoo import cached_zoo, save_random_adapter

CAPACITY = 8


def test_one_adapter_more_than_fits_with_base_traffic_chunking_and_preemption(tmp_path):
    base = cached_zoo().base("llama")
    options = {"target_modules": "all-linear", "r": 8}
    adapters = {
        str(n): save_random_adapter(base, tmp_path / str(n), n, **options) for n in range(4)
    }
    names = [None, *adapters] * 3
    prompts = [list(range(10 + n, 50 + n)) for n in range(len(names))]
    params = GREEDY.model_copy(update={"max_tokens": 80})
    with small_llm(base) as roomy:
        roomy.load_adapters(adapters)
        expected = roomy.generate(prompts, params, names)
        all_adapters_bytes = roomy._engine.status().adapter_pages * roomy._engine.limits.page_bytes
    with small_llm(base, pool_bytes=all_adapters_bytes - 1, max_batch_tokens=24) as tight:
        tight.load_adapters(adapters)
        results = tight.generate(prompts, params, names)
        counters = tight._engine.status().counters
    assert counters.preemptions > 0 and counters.adapter_evictions > 0
    for result, reference in zip(results, expected, strict=True):
        assert_same(result, reference)


@pytest.mark.parametrize("num_adapters", [CAPACITY // 2, CAPACITY, 2 * CAPACITY, 8 * CAPACITY])
def test_past_capacity_a_warm_stream_misses_no_step_and_a_cold_one_waits_for_its_load_only(
    num_adapters,
):
    transfer_steps, adapter_pages = 5, 20
    simulation = Simulation(
        {str(version): adapter(adapter_pages) for version in ["warm", *range(num_adapters)]},
        num_pages=(CAPACITY + 1) * adapter_pages + 30,
        max_sequences=8,
        max_batch_tokens=32,
        host_bytes=CAPACITY * adapter_pages,
        page_tokens=16,
        delay=lambda _: transfer_steps,
    )
    simulation.add(make_request("warm", [1], 401, "warm"))
    while not simulation.tokens("warm"):
        simulation.step()
    waited = {}
    for step in range(400):
        if step % 4 == 0:
            simulation.add(make_request(str(step), [2] * 4, 4, str(step // 4 % num_adapters)))
            waited[str(step)] = 0
        simulation.step()
        assert len(simulation.tokens("warm")) == step + 2
        for name in waited:
            waited[name] += not simulation.outputs[name]
    assert max(waited.values()) <= 2 * (transfer_steps + 2)  # a read and an upload
    assert (simulation.counters.adapter_evictions > 0) == (num_adapters > CAPACITY)


def test_a_damaged_adapter_fails_its_own_requests_and_no_running_stream(tmp_path):
    entry = cached_zoo()["rank_3"]
    prompt, good = entry.prompts[1], AdapterRef("good", str(entry.adapter))
    weights = shutil.copytree(entry.adapter, tmp_path / "bad") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with small_llm(entry.base) as llm:
        engine = llm._engine
        engine.add(
            Request(id="good", prompt_token_ids=prompt.token_ids, params=GREEDY, adapter=good)
        )
        while not (early := engine.step()):
            pass
        bad = AdapterRef("bad", str(weights.parent))
        engine.add(Request(id="bad", prompt_token_ids=[5], params=GREEDY, adapter=bad))
        outputs = run_to_end(engine)
    assert isinstance(outputs["bad"][-1].error, AdapterError)
    assert [each.token_id for each in early + outputs["good"]] == prompt.reference.token_ids
