"""Text to tokens, for the base model or for an adapter that brings its own way of doing it."""

from __future__ import annotations

import dataclasses
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from loramux.adapters.stored_files import local_folder
from loramux.errors import AdapterError, ModelError, RequestError
from loramux.sampling import SamplingParams
from loramux.text import chat_template
from loramux.text.vocabulary import AdapterVocabularies, Vocabulary, blaming_the_tokenizer

if TYPE_CHECKING:
    from loramux.models.description import ModelDescription

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_OVERLAID_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token")


@dataclass(frozen=True)
class Tokenizer:
    """A vocabulary, chat templates and stop tokens. Safe to use from several threads."""

    vocabulary: Vocabulary | None
    """None for a model without tokenizer files, which takes token ids and gives no text."""
    templates: Mapping[str, str]
    """Chat templates by name: `default`, and perhaps `tool_use`."""
    special_tokens: Mapping[str, str]
    stop_token_ids: frozenset[int]
    """The base model's, which the engine knows too."""
    adapter_stop_token_ids: frozenset[int] = frozenset()
    trusted_templates: bool = True
    _shared: AdapterVocabularies = field(default_factory=AdapterVocabularies, repr=False)

    @classmethod
    def load(cls, description: ModelDescription) -> Tokenizer:
        """Read the base model's tokenizer. Raises `ModelError`."""
        folder, stop_token_ids = description.folder, description.stop_token_ids
        if not any((folder / name).exists() for name in _VOCABULARY_FILES):
            return cls(None, {}, {}, stop_token_ids)

        from transformers import AutoTokenizer  # slow to import

        try:
            loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            vocabulary = Vocabulary(loaded.backend_tokenizer)
        except Exception as error:
            raise ModelError(f"The tokenizer in {folder} cannot be read: {error}") from None
        templates = _name_templates(loaded.chat_template)
        special_tokens = dict(loaded.special_tokens_map)
        shared = AdapterVocabularies(vocabulary, folder / "tokenizer.json")
        return cls(vocabulary, templates, special_tokens, stop_token_ids, _shared=shared)

    def for_adapter(self, location: str) -> Tokenizer:
        """Lay over this tokenizer whatever an adapter's folder or URL holds of one.

        This reads files, so keep the result for each version. Raises `AdapterError`.
        """
        try:
            with local_folder(location, _OVERLAID_FILES) as folder:
                paths = [path for path in folder.iterdir() if path.name in _OVERLAID_FILES]
                files = {path.name: path.read_bytes() for path in paths}
        except OSError as error:
            raise AdapterError(f"The adapter's tokenizer files cannot be read: {error}") from None
        with blaming_the_tokenizer():
            return self._overlay(files) if files else self

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        backend = self.require_vocabulary().backend
        with blaming_the_tokenizer():
            try:
                # Unlike `encode`, the batch form releases the GIL.
                encodings = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            except (TypeError, UnicodeError):
                raise RequestError("The text is not valid Unicode", "prompt") from None
        token_ids: list[int] = encodings[0].ids
        return token_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of `token_ids`, special tokens included."""
        backend = self.require_vocabulary().backend
        with blaming_the_tokenizer():
            return str(backend.decode(token_ids, skip_special_tokens=False))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """Apply the chat template. `variables`, such as `tools`, are passed on to it."""
        return self.encode(self.render_chat(messages, **variables), add_special_tokens=False)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        template = self.choose_template(with_tools=bool(variables.get("tools")))
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        variables = {**self.special_tokens, **defaults, **variables, "messages": list(messages)}
        render = chat_template.render if self.trusted_templates else chat_template.render_untrusted
        try:
            return render(template, variables)
        except jinja2.TemplateError as error:
            raise RequestError(f"The chat template failed: {error}", "messages") from None

    def render_open_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """Render up to the end of the last message's text, for the model to continue it."""
        mark = uuid.uuid4().hex
        last = {**messages[-1], "content": f"{messages[-1]['content']}{mark}"}
        text, found, _ = self.render_chat([*messages[:-1], last], **variables).partition(mark)
        if not found:
            raise RequestError("The chat template leaves out the last message", "messages")
        return text

    def choose_template(self, with_tools: bool) -> str:
        name = "tool_use" if with_tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise RequestError("This model has no chat template; send a prompt instead", "messages")
        return self.templates[name]

    def add_stop_tokens(self, params: SamplingParams) -> SamplingParams:
        """Return `params` as the engine needs them: it knows the base's stop tokens only."""
        if params.stop:
            self.require_vocabulary()
        if params.ignore_eos or not self.adapter_stop_token_ids:
            return params
        stop_token_ids = tuple(self.adapter_stop_token_ids.union(params.stop_token_ids))
        return params.model_copy(update={"stop_token_ids": stop_token_ids})

    def require_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise RequestError("This model has no tokenizer, so it deals in token ids only")
        return self.vocabulary

    def _overlay(self, files: dict[str, bytes]) -> Tokenizer:
        def read_object(name: str) -> dict[str, Any]:
            with blaming_the_tokenizer(name):
                return {**json.loads(files.get(name, b"{}"))}

        config = read_object("tokenizer_config.json")
        vocabulary = self.vocabulary
        if "tokenizer.json" in files:
            with blaming_the_tokenizer("tokenizer.json"):
                vocabulary = self._shared.read(files["tokenizer.json"])
        elif vocabulary:
            added = read_object("added_tokens.json")
            listed = config.get("added_tokens_decoder") or {}
            added |= {token["content"]: int(token_id) for token_id, token in listed.items()}
            for token, token_id in added.items():
                if vocabulary.backend.token_to_id(token) != token_id:
                    raise ValueError(f"they add the token {token!r} but lack a tokenizer.json")

        templates = _name_templates(config.get("chat_template"))
        if "chat_template.jinja" in files:
            with blaming_the_tokenizer("chat_template.jinja"):
                templates["default"] = files["chat_template.jinja"].decode("utf-8-sig")
                if not templates["default"].strip():
                    raise ValueError("it is empty")
        special_tokens = {
            name: saved if isinstance(saved, str) else saved["content"]
            for name in _SPECIAL_TOKENS
            if (saved := config.get(name))
        }

        stop = read_object("generation_config.json").get("eos_token_id")
        stop_token_ids = {stop} if isinstance(stop, int) else set(map(int, stop or []))
        end = special_tokens.get("eos_token")
        if vocabulary and end and (end_id := vocabulary.backend.token_to_id(end)) is not None:
            stop_token_ids.add(end_id)
        return dataclasses.replace(
            self,
            vocabulary=vocabulary,
            templates=templates or self.templates,
            special_tokens={**self.special_tokens, **special_tokens},
            adapter_stop_token_ids=frozenset(stop_token_ids - self.stop_token_ids),
            trusted_templates=not templates or templates == self.templates,
        )


def vet_tokenizer_files(base: Callable[[], Tokenizer], folder: Path, vocab_size: int) -> None:
    """Refuse files that would fail every request. `base` is called only if there are any."""
    if any((folder / name).exists() for name in _OVERLAID_FILES):
        for token_id in base().for_adapter(str(folder)).adapter_stop_token_ids:
            if token_id >= vocab_size:
                message = f"Its stop token {token_id} is outside its vocabulary of {vocab_size}"
                raise AdapterError(message)


def _name_templates(saved: str | Mapping[str, str] | list[dict[str, str]] | None) -> dict[str, str]:
    if isinstance(saved, str):
        return {"default": saved}
    if isinstance(saved, list):
        return {entry["name"]: entry["template"] for entry in saved}
    return dict(saved or {})
