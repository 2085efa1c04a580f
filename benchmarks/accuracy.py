"""What each format costs in accuracy, on a CPU: `python -m benchmarks.accuracy OUT.json`.

SmolLM2-135M in bfloat16 is the yardstick. The base reads Python's own reference manual, and each
demo adapter the chats that it was trained on. Formats that `quantization` does not make are
rounded to their nearest codes here, without the calibration that their libraries would add.
"""

import dataclasses
import math
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple
from unittest import mock

import yaml
from transformers import AutoTokenizer

from benchmarks.measure import Report
from examples.train_demo_adapters import STYLES
from loramux import LLM, SamplingParams
from loramux.config import DEFAULT_MODEL
from loramux.demo import DEMO_ADAPTERS
from loramux.models.formats import rounding
from loramux_kernels import reference

TOPICS = ("exceptions", "naming", "objects", "execmodel", "for", "try", "class", "assignment")
TOKENS_OF_A_TOPIC, NUM_CHATS = 256, 16


class Format(NamedTuple):
    settings: dict[str, Any]
    round_matrix: rounding.Rounding | None = None
    """In place of the rounding that `quantization: fp8` does."""
    rounds_activations: bool = False


_FP8 = {"quantization": "fp8"}
FORMATS = {
    "16 bits": Format({}),
    "float32": Format({"dtype": "float32"}),
    "FP8 KV": Format({"kv_cache_dtype": "fp8"}),
    "FP8 weights": Format(_FP8),
    "FP8 weights and activations": Format(_FP8, rounds_activations=True),
    "FP8 groups and activations": Format(_FP8, partial(rounding.to_fp8, group_size=128), True),
    "int8": Format(_FP8, partial(rounding.to_integers, bits=8, group_size=2**24)),
    "int4": Format(_FP8, partial(rounding.to_integers, bits=4, group_size=128)),
    "NVFP4": Format(_FP8, partial(rounding.to_fp4, group_size=16)),
    "NF4": Format({"quantization": "nf4"}),
}


@dataclasses.dataclass(frozen=True)
class Text:
    adapter: str | None
    token_ids: list[int]
    num_unscored: int


def list_texts() -> Iterator[Text]:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    for topic in TOPICS:
        yield Text(None, tokenizer.encode(topics[topic])[:TOKENS_OF_A_TOPIC], 1)
    rows = yaml.safe_load((Path(__file__).parents[1] / "examples/demo_answers.yaml").read_bytes())
    for row in rows[:NUM_CHATS]:
        question = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        for name, write_answer in STYLES.items():
            yield Text(name, prompt + tokenizer.encode(write_answer(row[name])), len(prompt))


def score(chosen: Format, texts: list[Text]) -> dict[str, list[tuple[float, int]]]:
    """For the base and the adapters: each token's logprob, and the likeliest in its place."""
    with ExitStack() as stack:
        if chosen.round_matrix:
            stack.enter_context(mock.patch.object(rounding, "to_fp8", chosen.round_matrix))
        if chosen.rounds_activations:  # as a GPU with FP8 does
            stack.enter_context(mock.patch.object(reference, "multiplies_fp8", lambda _: True))
        settings = {"dtype": "bfloat16", "device": "cpu", "pool_bytes": "512MiB"} | chosen.settings
        llm = stack.enter_context(LLM(adapters=DEMO_ADAPTERS, **settings))
        prompts, adapters = [text.token_ids for text in texts], [text.adapter for text in texts]
        params = SamplingParams(max_tokens=0, prompt_logprobs=1)
        results = llm.generate(prompts, params, adapters, progress=False)
    scores: dict[str, list[tuple[float, int]]] = {"base": [], "adapters": []}
    for text, result in zip(texts, results, strict=True):
        for logprob, top in result.prompt_logprobs[text.num_unscored :]:
            scores["adapters" if text.adapter else "base"].append((logprob, next(iter(top))))
    return scores


def main(report: Report) -> None:
    texts, yardstick = list(list_texts()), None
    for name, chosen in FORMATS.items():
        scores = score(chosen, texts)
        yardstick = yardstick or scores
        for reader, own in scores.items():
            agrees = [a[1] == b[1] for a, b in zip(own, yardstick[reader], strict=True)]
            report[f"{name}, {reader}"] = {
                "tokens": len(own),
                "perplexity": round(math.exp(-statistics.mean(each[0] for each in own)), 3),
                "agreement": round(statistics.mean(agrees), 3),
            }


if __name__ == "__main__":
    main(Report(Path(sys.argv[1])))
