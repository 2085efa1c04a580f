"""Building one base with its adapters and PEFT's answers."""

from functools import cache, partial

from tests.zoo.build import build_case, build_once, seed_for
from tests.zoo.families.bases import build_base
from tests.zoo.families.cases import list_cases
from tests.zoo.records import Zoo, load_zoo, save_answers

PROMPT_LENGTHS = (5, 19, 83)  # 19 crosses a window and a page, and 83 a delta net's chunk


@cache
def cached_family_zoo(base: str, seed: int = 0, every_case: bool = False) -> Zoo:
    """With only the all-linear adapter and the middle prompt, unless `every_case`."""
    cases, lengths = list_cases(base), PROMPT_LENGTHS
    if not every_case:
        cases, lengths = cases[:1], lengths[1:2]
    folder = build_once(partial(_build, cases, lengths, seed), base, seed, every_case)
    return load_zoo(folder, cases)


def _build(cases, lengths, seed, out):
    base = cases[0].base
    build_base(base, out / "bases" / base, seed_for(seed, base))
    save_answers(out, {case.name: build_case(case, out, seed, lengths) for case in cases})
