"""All that a program can be written against is still offered, and nothing joins it by chance.

`surface/released.txt` lists what the first release offered, and never changes.
`public_names.txt` lists what has been added since. To add the new names to it:

    python -m tests.test_public_names
"""

import hashlib
import re
from pathlib import Path

import pytest

from tests.surface import find_breaks, list_surface
from tests.surface.declared import (
    describe_function,
    describe_schema,
    leads_somewhere,
    shown_import_paths,
)
from tests.zoo import cached_zoo

RELEASED = Path(__file__).parent / "surface/released.txt"
ADDED = Path(__file__).with_name("public_names.txt")


def read(*files):
    return {line for file in files for line in file.read_text().splitlines()}


@pytest.fixture(scope="module")
def surface():
    return list_surface(cached_zoo(), read(RELEASED, ADDED))


def test_the_released_list_is_as_it_was_released():
    lines = "".join(f"{line}\n" for line in sorted(read(RELEASED)))
    assert hashlib.sha256(lines.encode()).hexdigest().startswith("e42ae54ca28a0111")


def test_all_that_was_ever_offered_still_is(surface):
    assert find_breaks(read(RELEASED, ADDED), surface) == []


def test_no_name_becomes_public_unnoticed(surface):
    new = sorted(surface - read(RELEASED, ADDED))
    assert new == [], "if these are to stay for good, run python -m tests.test_public_names"


def test_each_import_path_in_the_docs_and_examples_works():
    paths = shown_import_paths()
    assert "loramux:LLM" in paths and [each for each in paths if not leads_somewhere(each)] == []


def test_each_route_has_its_answer_listed(surface):
    """OpenAPI tells what a route takes. What it gives is known only if `observed.py` calls it."""
    routes = [line for line in surface if re.fullmatch(r"http: [A-Z]+ \S+", line)]
    answered = {line.partition(" 200 is ")[0] for line in surface if " 200 is " in line}
    assert len(routes) > 20 and sorted(set(routes) - answered) == []


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (lambda a, b=0, new=0, *, other=0: None, []),
        (lambda a=0, b=0: None, []),
        (lambda a, b: None, ["f needs b"]),
        (lambda a, b=0, *, new: None, ["f needs new"]),
        (lambda a, new=0, b=0: None, ["f takes b at position 1"]),
        (lambda a, /, b=0: None, ["f takes a by name"]),
        (lambda a: None, ["f takes b at position 1", "f takes b by name"]),
    ],
)
def test_only_a_change_that_fails_an_old_call_is_a_break(function, breaks):
    before = set(describe_function("f", lambda a, b=0: None))
    assert find_breaks(before, set(describe_function("f", function))) == breaks


@pytest.mark.parametrize(
    ("field", "required", "breaks"),
    [
        ({"type": "string"}, [], []),
        ({"type": "string", "enum": ["a", "b", "c"]}, [], []),
        ({"type": "string", "enum": ["a"]}, [], ['POST takes x as string "b"']),
        ({"type": "string", "enum": ["a", "b"]}, ["x"], ["POST needs x"]),
    ],
)
def test_only_a_change_that_fails_an_old_body_is_a_break(field, required, breaks):
    def describe(field, required):
        return set(describe_schema("POST", {"properties": {"x": field}, "required": required}, {}))

    before = describe({"type": "string", "enum": ["a", "b"]}, [])
    assert find_breaks(before, describe(field, required)) == breaks


if __name__ == "__main__":
    added = read(ADDED) | list_surface(cached_zoo()) - read(RELEASED)
    ADDED.write_text("".join(f"{line}\n" for line in sorted(added)))
