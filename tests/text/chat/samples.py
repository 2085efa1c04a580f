"""Tools, calls and real templates for the tests of chat formats."""

import functools
import importlib.util
import json
from pathlib import Path

import tokenizers

from loramux.text.chat.events import Call, join_events
from loramux.text.chat.formats import FORMATS_BY_NAME
from loramux.text.chat.thinking import THOUGHT_MARKERS
from loramux.text.grammar import split_markers
from loramux.text.tokenizer import Tokenizer
from loramux.text.vocabulary import Vocabulary

ALL_FORMATS = FORMATS_BY_NAME
HARMONY_MARKERS = ALL_FORMATS["harmony"].layout().markers
OF_CALLS = [marker for each in ALL_FORMATS.values() for marker in (*each.markers, each.handover)]
MARKERS = sorted({*THOUGHT_MARKERS, *HARMONY_MARKERS, *OF_CALLS} - {""})

PROPERTIES = {
    "port": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "near": {"anyOf": [{"type": "array"}, {"type": "null"}]},
}
SCHEMAS = {
    "tide": {"type": "object", "properties": PROPERTIES, "required": ["port"]},
    "wait": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Ask {name}", "parameters": it}}
    for name, it in SCHEMAS.items()
]
TIDE = {"port": 'Tromsø "}\\\n<b>', "code": "12", "days": 3, "exact": True, "near": ["é", None]}
CALLS = [Call("tide", json.dumps(TIDE, ensure_ascii=False)), Call("wait", "{}")]


def real_template(name):
    """One of those that trl ships. Importing it would take seconds."""
    package = Path(importlib.util.find_spec("trl").origin).parent
    return (package / "chat_templates" / f"{name}.jinja").read_text()


@functools.cache
def byte_vocabulary(with_markers):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    markers = [split_markers(each)[0] for each in MARKERS] if with_markers else []
    backend.add_special_tokens(["</s>", *markers])
    return Vocabulary(backend)


def tokenizer_with(template, with_markers=False):
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = byte_vocabulary(with_markers)
    return Tokenizer(vocabulary, {"default": template}, special_tokens, frozenset())


def read(reader, *chunks):
    events = [event for chunk in chunks for event in reader.feed(chunk, last=False)]
    return join_events(events + reader.feed("", last=True))


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
