"""A prompt is what transformers makes of the same folder, however that was saved."""

import json
import logging
import random
from contextlib import closing

import huggingface_hub
import numpy as np
import pytest
from transformers import AutoTokenizer
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from loramux import ModelError, SamplingParams
from loramux.engine.grammar import GrammarCompiler
from loramux.engine.messages import Request
from loramux.models.description import ModelDescription
from loramux.text.grammar import for_schema
from loramux.text.tokenizer import Tokenizer
from tests.api.server import Server
from tests.text import folders
from tests.zoo import build_base

WORDS = ["the", " sea", "  ", "\n", "é", "e\u0301", "🙂", "2,048", "It's", "▁", " <new>", "\r\n"]
WORDS += ["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<new pad>", "[INST]"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{{ turn_token }}{{ pad_token }}{{ unk_token }}"
)
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def name_of(function):
    return function.__name__


def load(folder):
    return Tokenizer.load(ModelDescription.load(str(folder)))


def assert_agree(ours, folder):
    theirs, draw = AutoTokenizer.from_pretrained(folder, mistral_format=False), random.Random(0)
    for _ in range(20):
        text = "".join(draw.choices(WORDS, k=draw.randint(1, 8)))
        token_ids = theirs.encode(text)
        assert ours.encode(text) == token_ids, text
        assert ours.decode(token_ids) == theirs.decode(token_ids)
    for tools in (None, TOOLS):
        messages = [{"role": "user", "content": text}]
        expected = theirs.apply_chat_template(messages, tools=tools, return_dict=False)
        assert ours.encode_chat(messages, tools=tools) == expected
    assert theirs.eos_token_id in ours.stop_token_ids | ours.extra_stop_token_ids


@pytest.mark.parametrize("place", folders.PLACES, ids=name_of)
@pytest.mark.parametrize("form", folders.FORMS, ids=name_of)
def test_a_base_gives_transformers_tokens(form, place, tmp_path):
    base = folders.save_base(tmp_path / "base", form)
    place(base, TEMPLATE, f"{{{{ tools }}}}{TEMPLATE}")
    assert_agree(load(base), base)


@pytest.mark.parametrize("save", [folders.as_a_trainer_saves_it, folders.as_copied_by_hand])
@pytest.mark.parametrize("form", folders.FORMS, ids=name_of)
def test_an_adapter_gives_transformers_tokens_for_its_own_folder(form, save, tmp_path):
    base = folders.save_base(tmp_path / "base", form)
    folders.in_two_files(base, "the base's", "the base's")
    tokenizer = load(base)
    bare = folders.save_base(tmp_path / "bare", form)
    for place in folders.PLACES:
        (adapter := tmp_path / place.__name__).mkdir()
        save(bare, adapter)
        place(adapter, TEMPLATE, f"{{{{ tools }}}}{TEMPLATE}")
        assert_agree(tokenizer.for_adapter(str(adapter)), adapter)


@pytest.mark.parametrize(
    "change",
    [
        {"add_prefix_space": False},
        {"legacy": True},
        {"split_special_tokens": True},
        {"eos_token": "<unk>"},
        {"additional_special_tokens": ["<new>"]},
        {"added_tokens_decoder": {290: folders.added_token("<new>", lstrip=True, special=False)}},
        {"add_bos_token": False, "add_eos_token": True},
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.parametrize("form", [folders.llama_2, folders.sentencepiece_alone], ids=name_of)
def test_each_field_of_an_adapters_tokenizer_config_counts(form, change, tmp_path):
    base = folders.save_base(tmp_path / "base", form)
    (adapter := tmp_path / "adapter").mkdir()
    folders.as_copied_by_hand(base, adapter)
    folders.edit(adapter / folders.CONFIG, chat_template=TEMPLATE, **change)
    assert_agree(load(base).for_adapter(str(adapter)), adapter)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
@pytest.mark.parametrize("code", [{}, {"auto_map": {"AutoTokenizer": ["own.Own", None]}}], ids=len)
def test_a_byte_level_vocabulary_declared_as_llamas_keeps_its_spaces(family, code, tmp_path):
    base = folders.save_base(tmp_path / "base", folders.byte_level_declared_as_llama, family)
    folders.edit(base / folders.CONFIG, **code)
    for tokenizer in (load(base), load(base).for_adapter(str(base))):
        assert tokenizer.decode(tokenizer.encode("the sea  é", False)) == "the sea  é"


def test_tekken_json_alone_gives_its_tokens_and_names_its_special_ones(tmp_path):
    base = folders.save_base(tmp_path / "base", folders.tekken_alone, "mistral")
    (base / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}")
    # After six special tokens come 256 bytes, and then "th", "the" and " the".
    assert load(base).encode_chat([{"role": "user", "content": "a the"}]) == [1, 3, 6 + 97, 264]


def test_tekken_json_is_read_the_same_where_mistral_common_is_installed(tmp_path, monkeypatch):
    base = folders.save_base(tmp_path / "base", folders.tekken_with_a_config)
    expected = load(base).encode("a the")
    for module in ("models.auto.tokenization_auto", "integrations.mistral.tokenizer"):
        monkeypatch.setattr(f"transformers.{module}.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    assert load(base).encode("a the") == expected


def test_a_base_without_a_vocabulary_says_so(tmp_path, caplog):
    base = folders.save_base(tmp_path / "base", lambda folder: None, "llama")
    with caplog.at_level(logging.WARNING):
        assert load(base).vocabulary is None
    assert "has no tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x0a\x0e\x0a\x05<un", "not a whole SentencePiece model"),
    ],
    ids=["pointer", "cut short"],
)
def test_a_damaged_tokenizer_model_is_refused_for_that(content, cause, tmp_path):
    base = folders.save_base(tmp_path / "base", folders.sentencepiece_alone)
    (base / "tokenizer.model").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        load(base)


@pytest.mark.parametrize("form", [*folders.FORMS, folders.tekken_alone], ids=name_of)
def test_a_download_asks_for_every_file_of_the_tokenizer(form, tmp_path, monkeypatch):
    remote = folders.save_base(tmp_path / "remote", form, "llama")
    folders.in_two_files(remote, "a", "b")
    names = {str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file()}
    fetched = set()

    def download(*_, revision, allow_patterns, ignore_patterns, **options):
        assert revision == remote.name  # the config's commit
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        fetched.update(huggingface_hub.utils.filter_repo_objects(names, **patterns))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: remote / name)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    ModelDescription.load("acme/tiny")
    assert fetched == names


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("form", [*folders.FORMS, folders.tekken_alone], ids=name_of)
def test_a_grammar_dictates_text_that_the_tokenizer_would_change(form, family, tmp_path):
    if form is folders.vocab_and_merges:
        family = "qwen2"
    base = folders.save_base(tmp_path / "base", form, family)
    text = "the e\u0301  sea é"
    grammar = for_schema({"const": text}).write()
    with closing(GrammarCompiler(ModelDescription.load(str(base)))) as compiler:
        request = Request(id="", prompt_token_ids=[], params=SamplingParams(), grammar=grammar)
        constraint, token_ids = compiler.start(request), []
        while not (token_ids and constraint.ends(token_ids[-1])):
            (mask,) = compiler.find_masks({0: (constraint, ())})[0]
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
            token_ids.append(int(allowed.argmax()))
    assert json.loads(load(base).decode(token_ids)) == text


@pytest.mark.parametrize("form", [folders.sentencepiece_alone, folders.tekken_alone], ids=name_of)
def test_a_model_stops_at_its_tokenizers_end_token_and_follows_grammars(form, tmp_path):
    base = build_base("mistral", tmp_path / "base", eos_token_id=0)
    for path in base.glob("token*"):
        path.unlink()
    form(base)
    body = {"prompt": "the sea", "max_tokens": 12, "return_token_ids": True}
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "the é"}}}
    with Server(base, tmp_path / "state") as server:

        def complete(**more):
            response = server.http.post("/v1/completions", json=body | more)
            assert response.is_success, response.text
            return response.json()["choices"][0]

        assert complete(logit_bias={2: 100})["token_ids"] == [2]
        assert complete(logit_bias={2: 100}, ignore_eos=True)["token_ids"] == [2] * 12
        assert len(complete(logit_bias={2: 100}, min_tokens=3)["token_ids"]) == 4
        assert complete(response_format=schema)["text"] == '"the é"'
