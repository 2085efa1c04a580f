"""A built zoo: where each case's files are, and what PEFT answered."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from tests.zoo.cases import CASES, Case


@dataclass(frozen=True)
class Continuation:
    """Greedy tokens in float32, never stopped early, with their logprobs."""

    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    reference: Continuation
    """Under PEFT."""
    base_reference: Continuation
    """Under the bare base model. Its tokens differ from the reference's."""


@dataclass(frozen=True)
class Entry:
    case: Case
    base: Path
    adapter: Path
    prompts: list[Prompt]
    """Empty for a case that must be refused."""

    @property
    def name(self) -> str:
        return self.case.name


@dataclass(frozen=True)
class Zoo:
    folder: Path
    entries: dict[str, Entry]

    def __getitem__(self, name: str) -> Entry:
        return self.entries[name]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries.values())

    def base(self, name: str) -> Path:
        return self.folder / "bases" / name

    def matching(self, base: str) -> list[Entry]:
        """The entries on one base that must give PEFT's answer."""
        return [entry for entry in self if entry.case.base == base and not entry.case.refusal]


ANSWERS = "answers.json"
_ANSWERS_BY_CASE = TypeAdapter(dict[str, list[Prompt]])


def save_answers(folder: Path, answers: dict[str, list[Prompt]]) -> None:
    (folder / ANSWERS).write_bytes(_ANSWERS_BY_CASE.dump_json(answers))


def load_zoo(folder: Path, cases: Iterable[Case] = CASES) -> Zoo:
    answers = _ANSWERS_BY_CASE.validate_json((folder / ANSWERS).read_bytes())
    entries = {
        case.name: Entry(
            case, folder / "bases" / case.base, folder / "adapters" / case.name, answers[case.name]
        )
        for case in cases
        if case.name in answers
    }
    return Zoo(folder, entries)
