"""What the costliest JSON schemas take, from a parsed body to a refusal or a first mask.

    python -m benchmarks.schemas [--model MODEL]

Each shape of schema grows by a third at a time, up to the limit on its bytes. This thread plays the
one that steps: it waits for the compiler, and then asks for the masks of 32 random tokens.
"""

import argparse
import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from loramux.config import DEFAULT_MODEL
from loramux.engine.grammar import Constraint, GrammarCompiler
from loramux.engine.messages import Request
from loramux.errors import RequestError
from loramux.models.description import ModelDescription
from loramux.sampling import SamplingParams
from loramux.text import grammar

NUM_MASKS = 32


def record(count: int, value: Callable[[int], Any], required: bool) -> dict[str, Any]:
    properties = {f"p{index}": value(index) for index in range(count)}
    names = list(properties) if required else []
    return {"type": "object", "properties": properties, "required": names}


def chain(count: int) -> dict[str, Any]:
    links: dict[str, Any] = {
        f"d{index}": {"type": "array", "items": {"$ref": f"#/$defs/d{index + 1}"}}
        for index in range(count)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "integer"}}}


SHAPES: dict[str, Callable[[int], dict[str, Any]]] = {
    "optional properties": lambda count: record(count, lambda _: {"type": "string"}, False),
    "required properties": lambda count: record(count, lambda _: {"type": "integer"}, True),
    "patterns": lambda count: record(count, lambda i: {"pattern": f"^[a-z]{{3}}{i}$"}, True),
    "enum values": lambda count: {"enum": [f"value {index}" for index in range(count)]},
    "alternatives": lambda count: {
        "anyOf": [record(2, lambda _, i=index: {"const": i}, True) for index in range(count)]
    },
    "chained $refs": chain,
    "characters of a const": lambda count: {"const": "word " * (count // 5)},
}


class Cost(NamedTuple):
    accepted: bool
    total_s: float
    stall_s: float = 0.0
    """The longest that this thread was kept from running while the engine compiled."""
    mask_s: float = 0.0


def measure(written: grammar.Grammar, compiler: GrammarCompiler) -> Cost:
    started_at, stall_s = time.perf_counter(), 0.0
    try:
        text = written.write()
        grammar.try_compiling(text, written.param)
        request = Request(id="", prompt_token_ids=[], params=SamplingParams(), grammar=text)
        ticked_at, constraint = time.perf_counter(), compiler.start(request)
        while not constraint.is_compiled():
            time.sleep(0.001)
            stall_s, ticked_at = max(stall_s, time.perf_counter() - ticked_at), time.perf_counter()
    except RequestError:
        return Cost(False, time.perf_counter() - started_at)
    return Cost(
        True, time.perf_counter() - started_at, stall_s, time_slowest_mask(compiler, constraint)
    )


def time_slowest_mask(compiler: GrammarCompiler, constraint: Constraint) -> float:
    generator, slowest_s = np.random.default_rng(0), 0.0
    with contextlib.suppress(RequestError):  # llguidance gives up on a mask that takes too long
        for _ in range(NUM_MASKS):
            started_at = time.perf_counter()
            (mask,) = compiler.find_masks({0: (constraint, ())})[0]
            slowest_s = max(slowest_s, time.perf_counter() - started_at)
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            if constraint.ends(int(generator.choice(allowed))):
                break
    return slowest_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    compiler = GrammarCompiler(ModelDescription.load(parser.parse_args().model))
    measure(grammar.for_schema({}), compiler)  # waits for the sandbox, as a server does at start-up
    for name, shape in SHAPES.items():
        costs, count = {}, 250
        with contextlib.suppress(RequestError):  # past the limit on bytes
            while True:
                costs[count] = measure(grammar.for_schema(shape(count)), compiler)
                count += count // 3
        most = max((count for count in costs if costs[count].accepted), default=0)
        _, total_s, stall_s, mask_s = map(max, zip(*costs.values(), strict=True))
        print(
            f"{name}: {most:,} accepted of {max(costs):,} tried; slowest answer {total_s:.2f} s, "
            f"stall {stall_s * 1000:.0f} ms, mask {mask_s * 1000:.0f} ms"
        )
    compiler.close()


if __name__ == "__main__":
    main()
