"""Workload W: the seeded traffic that every benchmark replays. Standard library only."""

import random
from typing import NamedTuple

MIN_LENGTH, MAX_LENGTH = 8, 512
DEFAULT_VOCAB_SIZE = 128_000

_ZIPF_EXPONENTS = {"uniform": 0.0, "zipf": 1.0}


class WorkloadRequest(NamedTuple):
    prompt: list[int]
    output_len: int
    adapter: int | None
    """Counted from zero; None is the base model."""


def make_workload(
    traffic: str, count: int = 512, seed: int = 0, vocab_size: int = DEFAULT_VOCAB_SIZE
) -> list[WorkloadRequest]:
    """Return `count` requests whose prompt and output lengths are uniform in 8..512.

    `traffic` is `none`, `uniform:N` or `zipf:N` (exponent 1) over N adapters. Prompts and lengths
    are the same for every kind of traffic.
    """
    rng = random.Random(seed)
    lengths = [
        (rng.randint(MIN_LENGTH, MAX_LENGTH), rng.randint(MIN_LENGTH, MAX_LENGTH))
        for _ in range(count)
    ]
    prompts = [[rng.randrange(vocab_size) for _ in range(length)] for length, _ in lengths]
    adapters = draw_adapters(traffic, count, rng)
    return [
        WorkloadRequest(prompt, output_len, adapter)
        for prompt, (_, output_len), adapter in zip(prompts, lengths, adapters, strict=True)
    ]


def draw_adapters(traffic: str, count: int, rng: random.Random) -> list[int | None]:
    """Choose the adapter of each of `count` requests."""
    if traffic == "none":
        return [None] * count
    kind, _, size = traffic.partition(":")
    if kind not in _ZIPF_EXPONENTS or not size.isdecimal() or int(size) == 0:
        raise ValueError(f"Traffic is none, uniform:N or zipf:N, not {traffic!r}")
    weights = [(place + 1) ** -_ZIPF_EXPONENTS[kind] for place in range(int(size))]
    return list(rng.choices(range(int(size)), weights, k=count))
