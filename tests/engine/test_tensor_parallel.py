"""Sharded engines give PEFT's answer. The zoo's bases have two KV heads, so four shards share."""

import pytest
import torch

from loramux import SamplingParams, SettingsError
from loramux.engine.distributed.channel import Channel
from loramux.engine.distributed.rendezvous import Rendezvous
from tests.engine.checks import GREEDY, TOLERANCE, assert_matches_peft, assert_same, small_llm
from tests.zoo import BASES, build_base, cached_zoo, load_peft_model, save_random_adapter

slow = pytest.mark.slow
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]
PROMPT = list(range(20, 41))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=slow)])
@pytest.mark.parametrize("lora_sharding", ["replicated", pytest.param("full", marks=slow)])
@pytest.mark.parametrize("base", BASES)
def test_two_shards_match_peft_on_the_zoo(base, lora_sharding, seed, shards_in_threads):
    zoo = cached_zoo(seed)
    with small_llm(zoo.base(base), tensor_parallel=2, lora_sharding=lora_sharding) as llm:
        assert_matches_peft(llm, zoo.matching(base))


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A tied base that four shards cannot split evenly; each module alone, and odd ranks."""
    folder = tmp_path_factory.mktemp("awkward")
    base = build_base("llama_tied", folder / "base", vocab_size=301, intermediate_size=170)
    options = {name: dict(target_modules=[name]) for name in MODULES}
    options |= {f"rank_{r}": dict(target_modules=MODULES, r=r) for r in (1, 3, 8, 24)}
    adapters, expected = {}, {}
    for name in options:
        adapters[name] = save_random_adapter(base, folder / name, **options[name])
        with torch.no_grad():
            logits = load_peft_model(base, adapters[name])(torch.tensor([PROMPT])).logits[0, :-1]
        expected[name] = logits.log_softmax(1)[range(len(logits)), PROMPT[1:]].tolist()
    return base, adapters, expected


@pytest.mark.parametrize(
    ("num_shards", "lora_sharding"),
    [(1, "replicated"), (2, "replicated"), (2, "full"), (4, "replicated"), (4, "full")],
)
def test_each_module_and_rank_is_exact(awkward, num_shards, lora_sharding, shards_in_threads):
    base, adapters, expected = awkward
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    with small_llm(base, tensor_parallel=num_shards, lora_sharding=lora_sharding) as llm:
        llm.load_adapters(adapters)
        *results, bare = llm.generate([PROMPT] * (len(adapters) + 1), params, [*adapters, None])
    for name, result in zip(adapters, results, strict=True):
        assert scores(result) == pytest.approx(expected[name], abs=TOLERANCE), name
        assert scores(bare) != pytest.approx(expected[name], abs=0.1), name


def scores(result):
    return [entry.logprob for entry in result.prompt_logprobs[1:]]


def test_shards_in_their_own_processes_sample_what_one_shard_does():
    entry = cached_zoo()["llama_all_linear"]
    params = [GREEDY, GREEDY.model_copy(update=dict(temperature=1.0, top_p=0.9, seed=5))]
    results = []
    for num_shards in (1, 2):
        with small_llm(entry.base, tensor_parallel=num_shards) as llm:
            llm.load_adapter("tuned", entry.adapter)
            results.append(llm.generate([PROMPT] * 2, params, "tuned"))
    for sharded, whole in zip(*results, strict=True):
        assert_same(sharded, whole)


def test_a_plain_step_takes_one_broadcast(shards_in_threads, monkeypatch):
    with small_llm(cached_zoo().base("llama"), tensor_parallel=2, speculation="off") as llm:
        sent, send = [], Channel.send
        monkeypatch.setattr(Channel, "send", lambda *call: (sent.append(call), send(*call)))
        llm.generate([PROMPT] * 3, GREEDY)
        assert len(sent) == llm._engine.status().counters.steps


@pytest.mark.gpu
def test_nccl_collectives_replay_in_a_graph():
    """With one rank, which is all that NCCL allows on one card."""
    parallel = Rendezvous.open("127.0.0.1").connect_tensors(0, 1, torch.device("cuda", 0))
    assert parallel.capturable and parallel.group.name() == "nccl"
    x = torch.zeros(3, device="cuda")
    parallel.all_gather(parallel.all_reduce(x * 2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        gathered = parallel.all_gather(parallel.all_reduce(x * 2))
    x.fill_(4)
    graph.replay()
    assert gathered.tolist() == [[8, 8, 8]]


def test_a_shard_count_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(SettingsError, match=r"tensor_parallel=3 .* \[1, 2, 4, 8\]"):
        small_llm(cached_zoo().base("llama"), tensor_parallel=3)
