"""Shards that compute nothing and take as long as an H100 would, to put under the real engine."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

from loramux.adapters.ref import AdapterRef
from loramux.config import EngineSettings
from loramux.engine import engine
from loramux.engine.messages import EngineLimits
from loramux.engine.scheduling.adapter_manager import PackedInfo, Transfer
from loramux.engine.scheduling.plan import Guidance, StepPlan, StepResult
from loramux.engine.scheduling.scheduler import SchedulerLimits
from loramux.models.description import ModelDescription
from loramux.models.families import parse_spec
from loramux.models.pages import PAGE_TOKENS

# Fitted to the engine on an H100, at Llama-3.1-8B's shape with rank-16 adapters.
STEP_S = 0.0063  # a decode step at batch 1
PER_SEQUENCE_S = 0.000025  # a step of 256 sequences of workload W took 12.6 ms
PER_PROMPT_TOKEN_S = 0.000022
PER_ADAPTER_S = 0.000046  # 64 different adapters add 2.9 ms to a step of 64
ADAPTER_READ_S = 0.1  # an assumption: reading, packing and uploading 84 MB, beside the steps

_VOCAB_SIZE, _ADAPTER_PAGES = 128_256, 40


@functools.cache
def _describe_model() -> ModelDescription:
    spec = parse_spec({"model_type": "llama", "vocab_size": _VOCAB_SIZE})
    return ModelDescription("stand-in", None, Path("/nonexistent"), spec, frozenset(), {})


class StandInShards:
    """They answer each request with its prompt's tokens, over and over."""

    limits = EngineLimits(2048, num_pages=26_000, page_bytes=2**21, device="none", dtype="bfloat16")
    is_asynchronous = True
    num_graph_steps = 0

    def __init__(
        self,
        settings: EngineSettings,
        num_adapters: int = 1000,
        clock: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        """They hold `num_adapters` in the pool, and as many in host memory."""
        self.description = _describe_model()
        self.scheduler_limits = SchedulerLimits(
            max_sequences=settings.max_sequences,
            max_batch_tokens=settings.max_batch_tokens,
            page_tokens=PAGE_TOKENS,
            max_adapter_pages=_ADAPTER_PAGES,
            num_adapter_slots=num_adapters + 1,
            host_cache_bytes=num_adapters,
            caches_prefixes=False,
            balanced_tokens=256,
        )
        self.adapters_in_step = 0
        self._clock, self._sleep = clock, sleep
        self._prompts: dict[int, list[int]] = {}
        self._transfers: list[tuple[float, Transfer]] = []  # each with the time when it ends
        self._busy_until_s = 0.0
        self._token_ids: list[int] = []

    def forward(self, plan: StepPlan) -> None:
        for new in plan.new_sequences:
            self._prompts[new.batch_slot] = new.token_ids[: new.num_prompt_tokens]
        self._token_ids, num_prompt_tokens = [], 0
        for chunk in plan.chunks:
            prompt = self._prompts[chunk.batch_slot]
            if chunk.samples:
                end = chunk.first_position + chunk.num_tokens
                self._token_ids.append(prompt[end % len(prompt)])
            if chunk.first_position < len(prompt):
                num_prompt_tokens += chunk.num_tokens
        self.adapters_in_step = len({chunk.adapter_slot for chunk in plan.chunks} - {0})
        self._busy_until_s = max(self._busy_until_s, self._clock()) + (
            STEP_S
            + PER_SEQUENCE_S * len(self._token_ids)
            + PER_PROMPT_TOKEN_S * num_prompt_tokens
            + PER_ADAPTER_S * self.adapters_in_step
        )

    def sample(self, guidance: Guidance) -> Callable[[], StepResult]:
        result, ends_s = StepResult(self._token_ids, {}, {}), self._busy_until_s

        def wait() -> StepResult:
            self._sleep(max(ends_s - self._clock(), 0.0))
            return result

        return wait

    def read(self, ref: AdapterRef) -> None:
        info = PackedInfo(
            _ADAPTER_PAGES, host_bytes=1, vocab_size=_VOCAB_SIZE, invocation_token_ids=()
        )
        self._transfers.append((self._clock() + ADAPTER_READ_S, Transfer(ref.version, 0.0, info)))

    def upload(self, version: str, slot: int, pages: list[int]) -> None:
        self._transfers.append((self._clock(), Transfer(version, 0.0)))

    def poll(self) -> list[Transfer]:
        now_s = self._clock()
        ended = [transfer for ends_s, transfer in self._transfers if ends_s <= now_s]
        self._transfers = [each for each in self._transfers if each[0] > now_s]
        return ended

    def idle(self) -> None:
        self._sleep(0.001)

    def drop(self, version: str) -> None:
        pass

    def close(self) -> None:
        pass


def replace_shards() -> None:
    """A Ray worker's set-up hook: its engine then starts on these in place of a device."""
    engine.ShardGroup = lambda settings, *_: StandInShards(settings)
