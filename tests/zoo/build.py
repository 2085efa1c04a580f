"""Building the zoo, and sharing one build among test runs."""

import getpass
import hashlib
import inspect
import re
import shutil
import tempfile
import warnings
import zlib
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from tests.zoo.adapters import load_peft_model, save_random_adapter
from tests.zoo.answers import PROMPT_LENGTHS, draw_prompt
from tests.zoo.bases import build_base, load_base, seeded
from tests.zoo.cases import CASES, Case
from tests.zoo.records import ANSWERS, Prompt, Zoo, load_zoo, save_answers


def build_zoo(out: Path, seed: int = 0, only: str = "") -> Zoo:
    """Build the cases whose names match the regex `only`, and their bases, under `out`."""
    cases = [case for case in CASES if re.search(only, case.name)]
    if not cases:
        raise ValueError(f"No case's name matches {only!r}")

    for name in {case.base for case in cases}:
        build_base(name, out / "bases" / name, seed_for(seed, name))
    save_answers(out, {case.name: build_case(case, out, seed) for case in cases})
    return load_zoo(out)


@cache
def cached_zoo(seed: int = 0, only: str = "") -> Zoo:
    """The same, built once for every process of this user. Do not change its files."""
    return load_zoo(build_once(partial(build_zoo, seed=seed, only=only), seed, only))


def build_once(build: partial[object], *options: object) -> Path:
    """The folder that `build` fills, kept while `options`, this code and the libraries stay."""
    libraries = [version(name) for name in ("torch", "transformers", "peft")]
    packages = {Path(__file__).parent, Path(inspect.getfile(build.func)).parent}
    sources = sorted(path.read_bytes() for package in packages for path in package.glob("*.py"))
    key = hashlib.sha256(repr((options, libraries, sources)).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"loramux-zoo-{getpass.getuser()}", key)
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / ANSWERS).exists():  # it is written last
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
    return folder


def seed_for(seed: int, name: str) -> int:
    """By name, so that adding a case changes no other."""
    return zlib.crc32(f"{seed}/{name}".encode())


def build_case(
    case: Case, out: Path, zoo_seed: int, lengths: tuple[int, ...] = PROMPT_LENGTHS
) -> list[Prompt]:
    base, folder = out / "bases" / case.base, out / "adapters" / case.name
    seed = seed_for(zoo_seed, case.name)
    save_random_adapter(base, folder, seed, **case.options)
    with seeded(seed + 1), warnings.catch_warnings(action="ignore"):
        if case.edit:
            case.edit(folder)
        if case.refusal:
            return []
        tuned, bare = load_peft_model(base, folder, case.vocab_size), load_base(base)
        prompts = [draw_prompt(tuned, bare, length) for length in lengths]
    if case.disguise:
        case.disguise(folder)
    return prompts
