"""Starting, interrupting and closing an engine."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

from loramux import SettingsError
from loramux.concurrency import child
from loramux.engine.worker import shard, sizing
from loramux.errors import UnavailableError
from loramux.models.parallel import TensorParallel
from tests.engine.checks import GREEDY, assert_same, small_llm
from tests.zoo import cached_zoo


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", ["rank_3", "qwen2_all_linear"])
def test_closing_frees_the_pool_and_the_weights_at_once(name, without_collector):
    entry = cached_zoo()[name]
    with small_llm(entry.base) as llm:
        llm.load_adapter("tuned", entry.adapter)
        llm.generate([5, 6], GREEDY, "tuned")
        local = llm._engine.shards.local
        memory = [weakref.ref(local.pool), weakref.ref(local.runner._model.embedding.weight)]
    assert [each() for each in memory] == [None, None]


def test_the_collectives_start_before_the_pool_is_sized_and_end_after_the_graphs(
    monkeypatch, shards_in_threads, without_collector
):
    events = []

    def noting(owner, name):
        original = getattr(owner, name)

        def call(*arguments):
            if threading.current_thread() is threading.main_thread():
                events.append(name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, call)

    for call in (
        (TensorParallel, "all_reduce"),
        (TensorParallel, "close"),
        (sizing, "count_pages"),
    ):
        noting(*call)
    with small_llm(cached_zoo().base("llama"), tensor_parallel=2) as llm:
        weakref.finalize(llm._engine.shards.local.runner, events.append, "graphs freed")
    assert list(dict.fromkeys(events)) == ["all_reduce", "count_pages", "graphs freed", "close"]


@pytest.mark.parametrize(("num_shards", "failing"), [(2, 1), (4, 3)])
def test_a_shard_that_ends_before_the_rendezvous_is_named_at_once(num_shards, failing, monkeypatch):
    followers, start = [], child.start

    def start_one_that_fails(function, settings, tp_rank, address):
        call = (sys.exit, 3) if tp_rank == failing else (function, settings, tp_rank, address)
        followers.append(start(*call))
        return followers[-1]

    monkeypatch.setattr(child, "start", start_one_that_fails)
    with pytest.raises(UnavailableError, match=f"shard {failing} ended with status 3"):
        small_llm(cached_zoo().base("llama"), tensor_parallel=num_shards)
    assert None not in [follower.poll() for follower in followers]


def test_a_second_ctrl_c_leaves_no_step_running_beside_the_next_call(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    entry = cached_zoo()["rank_3"]
    with small_llm(entry.base, cuda_graphs=False) as llm:
        step, stepping, most_at_once = llm._engine.step, [], []

        def step_through_two_interrupts():
            stepping.append(None)
            if not most_at_once:
                most_at_once.append(1)
                for _ in range(2):
                    time.sleep(0.1)
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.3)
            most_at_once.append(len(stepping))
            outputs = step()
            stepping.pop()
            return outputs

        monkeypatch.setattr(llm._engine, "step", step_through_two_interrupts)
        with pytest.raises(KeyboardInterrupt):
            try:
                llm.generate([5], GREEDY)
            finally:
                time.sleep(0.15)  # wherever the second one lands, it lands in this block
        long = GREEDY.model_copy(update={"max_tokens": 400})
        llm.generate([5], long)
        (result,) = llm.generate(entry.prompts[0].token_ids, GREEDY)
    assert max(most_at_once) == 1
    assert_same(result, entry.prompts[0].base_reference)


def test_a_missing_compiler_is_named_before_any_weight_is_read(monkeypatch, tmp_path):
    def fail_as_triton_does(*_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    shutil.copy(cached_zoo().base("llama") / "config.json", tmp_path)
    monkeypatch.setattr(shard, "select_kernels", fail_as_triton_does)
    with pytest.raises(SettingsError, match=r"C compiler and Python\.h"):
        small_llm(tmp_path)


@pytest.mark.gpu
def test_triton_itself_fails_that_early_without_a_compiler(tmp_path):
    shutil.copy(cached_zoo().base("llama") / "config.json", tmp_path)
    slim = os.environ | {"CC": "/nonexistent/cc", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    program = f"import loramux; loramux.LLM({str(tmp_path)!r})"
    run = subprocess.run([sys.executable, "-c", program], env=slim, capture_output=True, text=True)
    assert "C compiler and Python.h" in run.stderr.splitlines()[-1]


@pytest.mark.gpu
def test_closing_gives_the_gpus_memory_back(without_collector):
    entry = cached_zoo()["rank_3"]
    with small_llm(entry.base, pool_bytes="1GiB") as llm:
        llm.load_adapter("tuned", entry.adapter)
        llm.generate([5, 6], GREEDY, "tuned")
        reserved_bytes = torch.cuda.memory_reserved()
    assert reserved_bytes - torch.cuda.memory_reserved() >= 0.99 * 2**30
