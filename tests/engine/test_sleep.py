"""Sleep gives the memory back, and waking loses nothing."""

import pytest
import torch

from loramux.engine.worker.memory import Memory
from loramux.errors import RequestError, UnavailableError
from tests.engine.checks import GREEDY, assert_matches_peft, small_llm
from tests.zoo import cached_zoo


def holds_memory(llm):
    """Whether the pool does, and a weight deep inside the model."""
    shard = llm._engine.shards.local
    weight = shard.runner._model._sublayers[-1]._before.for_rows(None).weight
    return [bool(each.untyped_storage().nbytes()) for each in (shard.pool, weight)]


@pytest.mark.parametrize("num_shards", [1, 2])
def test_every_adapter_answers_as_before(num_shards, shards_in_threads):
    entries = cached_zoo().matching("llama")[::6]
    with small_llm(entries[0].base, tensor_parallel=num_shards) as llm:
        assert_matches_peft(llm, entries)
        llm.sleep(0)
        assert holds_memory(llm) == [False, True]
        llm.sleep()
        assert holds_memory(llm) == [False, False]
        llm.wake_up(["weights"])
        with pytest.raises(UnavailableError, match="asleep"):
            llm.generate([1, 2], GREEDY)
        with pytest.raises(RequestError, match="not 'graphs'"):
            llm.wake_up(["graphs"])
        llm.wake_up()
        llm._engine.shards.local.pool.view(torch.uint8).data.fill_(255)  # NaN
        assert_matches_peft(llm, entries)


def test_tables_that_changed_since_the_last_sleep_come_back_as_they_are_now():
    entries = cached_zoo().matching("llama")[:1]
    with small_llm(entries[0].base) as llm:
        table = llm._engine.shards.local.runner._batch_slots.token_ids
        for prompt in ([5, 6, 7], [8, 9, 10]):
            llm.generate(prompt, GREEDY)
            llm.sleep(0)
            assert not table.untyped_storage().nbytes()
            llm.wake_up()
            assert table[0, :3].tolist() == prompt


def test_it_stays_asleep_while_someone_else_has_its_memory(monkeypatch):
    def take(memory, take=Memory.take):
        take(memory)
        raise torch.OutOfMemoryError("CUDA out of memory")

    entries = cached_zoo().matching("llama")[:1]
    with small_llm(entries[0].base) as llm:
        llm.sleep()
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="stays asleep"):
            patch.setattr(Memory, "take", take)
            llm.wake_up()
        assert holds_memory(llm) == [False, False]
        llm.wake_up()
        assert_matches_peft(llm, entries)


@pytest.mark.gpu
def test_graphs_run_again_and_the_device_is_nearly_empty_meanwhile():
    entries = cached_zoo().matching("llama")[:2]
    with small_llm(entries[0].base, pool_bytes="2GiB") as llm:
        awake_bytes = torch.cuda.memory_reserved()
        llm.sleep()
        assert torch.cuda.memory_reserved() <= awake_bytes - 2**31 * 0.99
        llm.wake_up()
        assert_matches_peft(llm, entries)
        assert llm._engine.status().counters.graph_steps


@pytest.mark.gpu
def test_the_threads_stacks_go_with_the_weights_and_come_back():
    driver = pytest.importorskip("cuda.bindings.driver")

    def count_stack_bytes():
        return driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE)[1]

    with small_llm(cached_zoo().base("llama")) as llm:
        awake_bytes = count_stack_bytes()
        llm.sleep()
        assert count_stack_bytes() < awake_bytes
        llm.wake_up()
        assert count_stack_bytes() == awake_bytes
