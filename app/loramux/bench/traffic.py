"""Seven kinds of traffic, seeded, each known by a letter. Standard library only."""

import itertools
import random
from collections.abc import Mapping
from typing import NamedTuple

from loramux.bench.workload import DEFAULT_VOCAB_SIZE

ARRIVALS_PER_S = 15
"""70% of what tuned vLLM sustains on W, with an 8B model on an H100."""
NUM_HISTORIES, HISTORY_TOKENS = 16, 12_000
SAMPLES_OF_A_PROMPT = 8

Sampling = Mapping[str, float]
Lengths = tuple[int, int]
GREEDY: Sampling = {"temperature": 0}


class TrafficKind(NamedTuple):
    purpose: str
    num_prompts: int
    prompt_lens: Lengths
    output_lens: Lengths
    sampling: Sampling = GREEDY
    has_one_adapter: bool = False
    arrives_steadily: bool = False


_QWENS_DEFAULTS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
_ROLLOUT = {"temperature": 1, "logprobs": 0}
KINDS = {
    "W": TrafficKind("Chat at saturation", 512, (8, 512), (8, 512)),
    "P": TrafficKind(
        "W with a checkpoint's usual sampling", 512, (8, 512), (8, 512), _QWENS_DEFAULTS
    ),
    "L": TrafficKind("Long documents, short answers", 64, (1000, 5000), (16, 128)),
    "C": TrafficKind("One token out", 768, (32, 512), (1, 1)),
    "R": TrafficKind("RL rollouts", 32, (256, 768), (128, 1024), _ROLLOUT, has_one_adapter=True),
    "S": TrafficKind("Steady arrivals", 200, (8, 512), (8, 512), arrives_steadily=True),
    "T": TrafficKind(
        "An agent's turns", 160, (10, 60), (16, 64), has_one_adapter=True, arrives_steadily=True
    ),
}


class TrafficRequest(NamedTuple):
    prompt: list[int]
    output_len: int
    adapter: int
    """Counted from zero."""
    arrives_s: float = 0.0


class Traffic(NamedTuple):
    requests: list[TrafficRequest]
    sampling: Sampling
    histories: list[TrafficRequest]
    """To be sent before the clock starts, so that the prefix cache has them."""


def make_traffic(
    letter: str, num_adapters: int, seed: int = 0, vocab_size: int = DEFAULT_VOCAB_SIZE
) -> Traffic:
    kind, rng = (
        KINDS[letter],
        random.Random(f"W{seed + 1000}" if letter == "P" else f"{letter}{seed}"),
    )

    def draw(count: int, prompt_lens: Lengths, output_lens: Lengths) -> list[TrafficRequest]:
        return [
            TrafficRequest(
                [rng.randrange(vocab_size) for _ in range(rng.randint(*prompt_lens))],
                rng.randint(*output_lens),
                rng.randrange(1 if kind.has_one_adapter else num_adapters),
            )
            for _ in range(count)
        ]

    histories = draw(NUM_HISTORIES, (HISTORY_TOKENS,) * 2, (1, 1)) if letter == "T" else []
    if letter == "R":
        requests = [
            prompt._replace(output_len=rng.randint(*kind.output_lens))
            for prompt in draw(kind.num_prompts, kind.prompt_lens, (1, 1))
            for _ in range(SAMPLES_OF_A_PROMPT)
        ]
    else:
        requests = draw(kind.num_prompts, kind.prompt_lens, kind.output_lens)
    if histories:
        turns = zip(requests, itertools.cycle(histories))
        requests = [turn._replace(prompt=history.prompt + turn.prompt) for turn, history in turns]
    if kind.arrives_steadily:
        times_s = itertools.accumulate(rng.expovariate(ARRIVALS_PER_S) for _ in requests)
        requests = [each._replace(arrives_s=next(times_s)) for each in requests]
    return Traffic(requests, kind.sampling, histories)
