import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from loramux.config import DEFAULT_MODEL
from loramux.errors import AdapterError
from loramux.models.description import ModelDescription
from loramux.text.tokenizer import Tokenizer

TEXT = "It's 2,048  tokens:\n\thé 🙂"


def replace(pattern, content):
    return {"type": "Replace", "pattern": pattern, "content": content}


def split(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def overlay(zoo, folder, **changes):
    saved = json.loads((zoo.base("llama") / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(saved | changes))
    return Tokenizer.load(ModelDescription.load(str(zoo.base("llama")))).for_adapter(str(folder))


DOUBLE = replace({"String": "a"}, "aa")
TO_BYTES = {"type": "ByteLevel"}
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre_tokenizer": split("(a+)+$")}, "regex that the base"),
        ({"decoder": replace({"Regex": "(a+)+$"}, "")}, "regex that the base"),
        ({"normalizer": DOUBLE}, "add much text"),
        ({"normalizer": {"type": "Prepend", "prepend": "a" * 100}}, "add much text"),
        ({"normalizer": {"type": "Sequence", "normalizers": [TO_BYTES] * 3}}, "repeats a step"),
        ({"normalizer": {"normalizers": [{"normalizers": [DOUBLE]}]}}, "add much text"),
        ({"normalizer": DOUBLE | {"normalizers": []}}, "steps inside it"),
        ({"added_tokens": [{"id": 300, "content": "a" * 1025, **FLAGS}]}, "longer than 1024"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_steps_that_could_take_all_the_time_or_memory_are_refused(zoo, tmp_path, changes, cause):
    with pytest.raises(AdapterError, match=cause):
        overlay(zoo, tmp_path, **changes)


def test_plain_steps_that_the_base_lacks_are_applied(zoo, tmp_path):
    steps = [{"type": "Prepend", "prepend": "_"}, replace({"String": " "}, "_")]
    own = overlay(zoo, tmp_path, normalizer={"type": "Sequence", "normalizers": steps})
    assert own.decode(own.encode("a b")) == "_a_b"


@pytest.mark.parametrize("model", [DEFAULT_MODEL, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_real_tokenizer_is_served_as_published_and_as_a_trainer_saves_it(model, tmp_path):
    description = ModelDescription.load(model)
    base, theirs = Tokenizer.load(description), AutoTokenizer.from_pretrained(description.folder)
    theirs.add_tokens(["<new>"])
    theirs.save_pretrained(tmp_path)
    assert base.for_adapter(str(tmp_path)).encode(f"{TEXT}<new>") == theirs.encode(f"{TEXT}<new>")
    published = tokenizers.Tokenizer.from_file(str(description.folder / "tokenizer.json"))
    assert base.for_adapter(str(description.folder)).encode(TEXT) == published.encode(TEXT).ids
