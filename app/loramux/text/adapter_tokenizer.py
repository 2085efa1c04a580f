"""What an adapter's folder holds of a tokenizer, read as transformers reads it.

Nobody has vouched for these files. So transformers sees only a copy, made after the checks in
`tokenizer_steps.py`, whose config has only the fields that decide how text becomes tokens: others
can name code, or files anywhere on the machine.
"""

import hashlib
import json
import tempfile
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson

from loramux.adapters.files import GENERATION_CONFIG, TOKENIZER_FILES, TOOL_TEMPLATE
from loramux.adapters.stored_files import local_folder
from loramux.errors import AdapterError
from loramux.models.auto_tokenizer import load_tokenizer
from loramux.text import tokenizer_steps
from loramux.text.vocabulary import Vocabulary, blaming_the_tokenizer

_CONFIG, _FAST, _SENTENCEPIECE = "tokenizer_config.json", "tokenizer.json", "tokenizer.model"
_ADDED_TOKENS, _SPECIAL_TOKENS = "added_tokens.json", "special_tokens_map.json"
_VOCABULARY_FORMS = ((_FAST,), (_SENTENCEPIECE,), ("vocab.json", "merges.txt"))
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE}

_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer")
"""These build steps of their own. Under any other name, tokenizer.json is taken as it stands."""
_TOKEN_FIELDS = (
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)
_STEP_FIELDS = ("added_tokens_decoder", "add_prefix_space", "legacy", "split_special_tokens")


@dataclass(frozen=True)
class OwnVocabulary:
    """An adapter's vocabulary, with the special tokens that transformers names in it."""

    vocabulary: Vocabulary
    special_tokens: Mapping[str, str]
    saved_tokens: frozenset[str]
    """Those of them that the files hold. transformers makes up ids for the others."""


class AdapterTokenizerFiles:
    """The files' contents. Any field may hold anything: call under `blaming_the_tokenizer`."""

    def __init__(self, location: str) -> None:
        try:
            with local_folder(location, TOKENIZER_FILES) as folder:
                present = [name for name in TOKENIZER_FILES if (folder / name).is_file()]
                self.contents = {name: (folder / name).read_bytes() for name in present}
        except OSError as error:
            raise AdapterError(f"The adapter's tokenizer files cannot be read: {error}") from None

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._read_object(_CONFIG)

    @property
    def is_whole(self) -> bool:
        """Whether transformers saved it, as against someone adding a file or two by hand."""
        return "tokenizer_class" in self.config

    def templates(self) -> dict[str, str]:
        """Template files, if there are any, take the place of all those in the config."""
        templates = {}
        for name, file in _TEMPLATE_FILES.items():
            if file in self.contents:
                with blaming_the_tokenizer(file):
                    templates[name] = self.contents[file].decode("utf-8-sig").replace("\r\n", "\n")
                    if not templates[name].strip():
                        raise ValueError("it is empty")
        return templates or name_templates(self.config.get("chat_template"))

    def special_tokens(self) -> dict[str, str]:
        """By name, for a folder without a vocabulary, which transformers cannot load."""
        fields = dict(self.config)
        if "added_tokens_decoder" not in fields:  # which took the older file's place
            fields |= self._read_object(_SPECIAL_TOKENS)
        named = {name: value for name, value in fields.items() if name.endswith("_token")}
        for name in _TOKEN_FIELDS:
            named |= fields[name] if isinstance(fields.get(name), dict) else {}
        return {
            name: value if isinstance(value, str) else value["content"]
            for name, value in named.items()
            if value and not isinstance(value, bool)  # such as add_bos_token
        }

    def added_tokens(self) -> dict[str, int]:
        listed = self.config.get("added_tokens_decoder") or {}
        added = {token["content"]: int(token_id) for token_id, token in listed.items()}
        return self._read_object(_ADDED_TOKENS) | added

    def stop_token_ids(self) -> set[int]:
        stop = self._read_object(GENERATION_CONFIG).get("eos_token_id")
        return {stop} if isinstance(stop, int) else set(map(int, stop or []))

    def vocabulary_files(self) -> dict[str, bytes]:
        """The copy for transformers, or nothing if the adapter has no vocabulary of its own."""
        forms = _VOCABULARY_FORMS if self.is_whole else _VOCABULARY_FORMS[:1]
        form = next((each for each in forms if self.contents.keys() >= set(each)), None)
        if form is None:
            return {}
        files = {name: self.contents[name].removeprefix(b"\xef\xbb\xbf") for name in form}
        declared = str(self.config.get("tokenizer_class")).removesuffix("Fast")
        config = _keep_fields(self.config, *_TOKEN_FIELDS, *_STEP_FIELDS)
        config["tokenizer_class"] = declared if declared in _CLASSES else "TokenizersBackend"
        objects = {
            _CONFIG: config,
            _SPECIAL_TOKENS: _keep_fields(self._read_object(_SPECIAL_TOKENS), *_TOKEN_FIELDS),
            _ADDED_TOKENS: self._read_object(_ADDED_TOKENS),
        }
        return files | {name: json.dumps(value).encode() for name, value in objects.items()}

    def _read_object(self, name: str) -> dict[str, Any]:
        with blaming_the_tokenizer(name):
            return {**json.loads(self.contents.get(name, b"{}"))}


class AdapterVocabularies:
    """Adapters' own vocabularies, one for each distinct content: trainers save many copies."""

    def __init__(self, base: Vocabulary | None = None, base_folder: Path | None = None) -> None:
        self._base, self._base_folder = base, base_folder
        self._in_use = weakref.WeakValueDictionary[bytes, OwnVocabulary]()
        # The latest outlives its adapter, for a trainer's next checkpoint: loading holds the GIL.
        self._latest: deque[OwnVocabulary] = deque(maxlen=1)

    def read(self, saved: AdapterTokenizerFiles) -> OwnVocabulary | None:
        """None if the adapter has none. It is cached for as long as a caller keeps it."""
        if not (files := saved.vocabulary_files()):
            return None
        key = b"".join(hashlib.sha256(content).digest() for content in files.values())
        own = self._in_use.get(key)
        if own is None:
            with blaming_the_tokenizer(next(iter(files))):
                own = self._in_use[key] = self._load(files, set(saved.added_tokens()))
        self._latest.append(own)
        return own

    def _load(self, files: dict[str, bytes], added: set[str]) -> OwnVocabulary:
        with tempfile.TemporaryDirectory(prefix="loramux-") as name:
            folder = Path(name)
            for file, content in files.items():
                (folder / file).write_bytes(content)
            if _FAST in files:
                saved = orjson.loads(files[_FAST])
                tokenizer_steps.check_steps(saved, self._base_steps)
                added |= {token["content"] for token in saved["added_tokens"]}
            elif _SENTENCEPIECE in files and files[_SENTENCEPIECE] != self._of_base(_SENTENCEPIECE):
                tokenizer_steps.check_sentencepiece(folder / _SENTENCEPIECE)
            loaded = load_tokenizer(folder)
        backend, special_tokens = loaded.backend_tokenizer, dict(loaded.special_tokens_map)
        token_ids = backend.get_vocab()
        tokenizer_steps.check_tokens(token_ids)
        # Grammars read tokenizer.json only, so for this adapter they use the base's.
        if _FAST not in files and self._base:
            base_ids = self._base.backend.get_vocab(with_added_tokens=False)
            if not base_ids.items() <= token_ids.items():
                raise ValueError("it changes the base's tokens, which takes a tokenizer.json")
        saved_tokens = frozenset(
            token
            for token in special_tokens.values()
            if token in added or backend.model.token_to_id(token) is not None
        )
        return OwnVocabulary(Vocabulary(backend), special_tokens, saved_tokens)

    @cached_property
    def _base_steps(self) -> list[tokenizer_steps.Saved]:
        """The base's steps as transformers rebuilt them and as published: trainers save either."""
        forms = [self._base and self._base.backend.to_str().encode(), self._of_base(_FAST)]
        pipelines = [orjson.loads(form) for form in forms if form]
        return [{stage: each.get(stage) for stage in tokenizer_steps.STAGES} for each in pipelines]

    def _of_base(self, name: str) -> bytes | None:
        path = self._base_folder and self._base_folder / name
        return path.read_bytes() if path and path.exists() else None


def name_templates(saved: str | Mapping[str, str] | list[dict[str, str]] | None) -> dict[str, str]:
    """Any of the forms in which transformers holds or saves chat templates."""
    if isinstance(saved, str):
        saved = {"default": saved}
    elif isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    return {name: template.removeprefix("\ufeff") for name, template in (saved or {}).items()}


def _keep_fields(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: fields[name] for name in fields if name in names or name.endswith("_token")}
