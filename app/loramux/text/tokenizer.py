"""Text to tokens, for the base model or for an adapter with tokenizer files of its own.

transformers loads the files, and the `tokenizers` pipeline that it builds is all that is kept.
"""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import tokenizers

from loramux.adapters.files import TOKENIZER_FILES
from loramux.errors import AdapterError, RequestError
from loramux.models.auto_tokenizer import load_base_tokenizer
from loramux.sampling import SamplingParams
from loramux.text import chat_template
from loramux.text.adapter_tokenizer import (
    AdapterTokenizerFiles,
    AdapterVocabularies,
    OwnVocabulary,
    name_templates,
)
from loramux.text.messages import read_messages
from loramux.text.vocabulary import Vocabulary, blaming_the_tokenizer

if TYPE_CHECKING:
    from loramux.models.description import ModelDescription

_log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 16  # more than text averages


@dataclass(frozen=True)
class Tokenizer:
    """A vocabulary, chat templates and stop tokens. Safe to use from several threads."""

    vocabulary: Vocabulary | None
    """None for a model without tokenizer files, which takes token ids and gives no text."""
    templates: Mapping[str, str]
    """Chat templates by name: `default`, and perhaps `tool_use`."""
    special_tokens: Mapping[str, str]
    stop_token_ids: frozenset[int]
    """Those of the base model's generation config, which the engine knows too."""
    extra_stop_token_ids: frozenset[int] = frozenset()
    """The tokenizer's end token and an adapter's stop tokens, which each request must name."""
    trusted_templates: bool = True
    control_tokens: tuple[str, ...] = ()
    """With `sanitize_control_tokens`, the tokens that only the template may write."""
    _shared: AdapterVocabularies = field(default_factory=AdapterVocabularies, repr=False)
    _own: OwnVocabulary | None = field(default=None, repr=False)  # `_shared` holds it weakly

    @classmethod
    def load(cls, description: ModelDescription) -> Tokenizer:
        """Read the base model's tokenizer. Raises `ModelError`."""
        folder, stop_token_ids = description.folder, description.stop_token_ids
        loaded = load_base_tokenizer(folder)
        if loaded is None:
            _log.warning("%s has no tokenizer, so it takes token ids and gives no text", folder)
            return cls(None, {}, {}, stop_token_ids)
        vocabulary = Vocabulary(loaded.backend_tokenizer)
        templates = name_templates(loaded.chat_template)
        # A chat fine-tune often keeps its base's generation config, which lacks its end of turn.
        end = loaded.eos_token_id
        ends = {end} if end is not None and end < description.spec.vocab_size else set()
        return cls(
            vocabulary,
            templates,
            dict(loaded.special_tokens_map),
            stop_token_ids,
            extra_stop_token_ids=frozenset(ends - stop_token_ids),
            control_tokens=_find_control_tokens(loaded.init_kwargs, vocabulary, templates),
            _shared=AdapterVocabularies(vocabulary, folder),
        )

    def for_adapter(self, location: str) -> Tokenizer:
        """Lay over this tokenizer whatever an adapter's folder or URL holds of one.

        This reads files, so keep the result for each version. Raises `AdapterError`.
        """
        files = AdapterTokenizerFiles(location)
        with blaming_the_tokenizer():
            return self._overlay(files) if files.contents else self

    def encode(self, text: str | tuple[str, str], add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch forms release the GIL.
        encode = self.require_vocabulary().backend.encode_batch_fast
        token_ids: list[int] = _encode(encode, text, add_special_tokens).ids
        return token_ids

    def encode_prediction(self, prediction: str | tuple[int, ...], most: int) -> tuple[int, ...]:
        """Its first `most` tokens, since no output is longer."""
        if prediction and isinstance(prediction, str):
            text = prediction[: most * _CHARACTERS_PER_TOKEN]
            return tuple(self.encode(text, add_special_tokens=False)[:most])
        return () if isinstance(prediction, str) else prediction[:most]

    def encode_within(
        self, text: str | tuple[str, str], max_tokens: int | None, side: str = "right"
    ) -> list[int]:
        """Cut as transformers does: special tokens stay, and of a pair the longer text yields."""
        token_ids, backend = self.encode(text), self.require_vocabulary().backend
        if max_tokens is None or len(token_ids) <= max_tokens:
            return token_ids
        texts = [text] if isinstance(text, str) else text
        parts = [_encode(backend.encode_batch_fast, each, False) for each in texts]
        room = max_tokens - backend.num_special_tokens_to_add(len(parts) == 2)
        if room < len(parts):
            raise RequestError(f"A limit of {max_tokens} tokens leaves none of the text", "prompt")
        for number, part in enumerate(sorted(parts, key=len)):
            part.truncate(room // (len(parts) - number), direction=side)
            room -= len(part)
        return list(backend.post_process(parts[0], parts[1] if parts[1:] else None).ids)

    def locate_tokens(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each token of `encode(text)` begins, in characters. An added BOS has no width."""
        vocabulary = self.require_vocabulary()
        encoding = _encode(vocabulary.backend.encode_batch, text, add_special_tokens)
        offsets, reached = [], 0
        tokens = zip(encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True)
        for token_id, (start, end), is_added in tokens:
            # Spans overlap after a prefix space and inside a character, and may omit spaces.
            is_inside = start < reached and vocabulary.continues_character(token_id)
            is_trimmed = start > reached and text[reached:start].isspace()
            offsets.append(reached if is_added or is_inside or is_trimmed else start)
            reached = max(reached, end)
        return offsets

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.require_vocabulary().decode(token_ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """Apply the chat template. `variables`, such as `tools`, are passed on to it."""
        return self.encode(self.render_chat(messages, **variables), add_special_tokens=False)

    def render_chat(
        self,
        messages: Sequence[Any],
        /,
        *,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """The text that transformers' `apply_chat_template` gives, by default for a reply."""
        template = self.choose_template(with_tools=variables.get("tools") is not None)
        read = read_messages(messages)
        self._refuse_control_tokens([read, variables])
        defaults = {"add_generation_prompt": not continue_final_message}
        variables = {
            **self.special_tokens,
            "tools": None,
            "documents": None,
            **defaults,
            **variables,
        }
        render = chat_template.render if self.trusted_templates else chat_template.render_untrusted
        try:
            return render(template, read, variables, continue_final_message)
        except jinja2.TemplateError as error:
            raise RequestError(f"The chat template failed: {error}", "messages") from None

    def choose_template(self, with_tools: bool) -> str:
        name = "tool_use" if with_tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise RequestError("This model has no chat template; send a prompt instead", "messages")
        return self.templates[name]

    def add_stop_tokens(self, params: SamplingParams) -> SamplingParams:
        """Return `params` as the engine needs them: it knows only `stop_token_ids`."""
        if params.stop:
            self.require_vocabulary()
        if params.ignore_eos or not self.extra_stop_token_ids:
            return params
        stop_token_ids = tuple(self.extra_stop_token_ids.union(params.stop_token_ids))
        return params.model_copy(update={"stop_token_ids": stop_token_ids})

    def require_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise RequestError("This model has no tokenizer, so it deals in token ids only")
        return self.vocabulary

    def _refuse_control_tokens(self, inputs: object) -> None:
        """transformers would encode such a token as plain text, which is not implemented here."""
        text = json.dumps(inputs, ensure_ascii=False, default=str) if self.control_tokens else ""
        for token in self.control_tokens:
            if json.dumps(token, ensure_ascii=False)[1:-1] in text:
                raise RequestError(
                    f"The chat holds the control token {token!r}, and this model's tokenizer sets "
                    "sanitize_control_tokens, so only its template may write that",
                    "messages",
                )

    def _overlay(self, files: AdapterTokenizerFiles) -> Tokenizer:
        own, templates = self._shared.read(files), files.templates()
        vocabulary = own.vocabulary if own else self.vocabulary
        special_tokens = own.special_tokens if own else files.special_tokens()
        if vocabulary and not own:
            for token, token_id in files.added_tokens().items():
                if vocabulary.backend.token_to_id(token) != token_id:
                    raise ValueError(f"they add the token {token!r} but lack a tokenizer.json")

        stop_token_ids = files.stop_token_ids() | self.extra_stop_token_ids
        end = special_tokens.get("eos_token")
        if vocabulary and end and (not own or end in own.saved_tokens):
            end_id = vocabulary.backend.token_to_id(end)
            stop_token_ids |= set() if end_id is None else {end_id}
        if not (own and templates and files.is_whole):
            special_tokens = {**self.special_tokens, **special_tokens}
        templates = templates or dict(self.templates)
        control_tokens = self.control_tokens
        if vocabulary and (files.is_whole or "sanitize_control_tokens" in files.config):
            control_tokens = _find_control_tokens(files.config, vocabulary, templates)
        return dataclasses.replace(
            self,
            vocabulary=vocabulary,
            templates=templates,
            special_tokens=special_tokens,
            extra_stop_token_ids=frozenset(stop_token_ids - self.stop_token_ids),
            trusted_templates=templates == self.templates,
            control_tokens=control_tokens,
            _own=own,
        )


def vet_tokenizer_files(base: Callable[[], Tokenizer], folder: Path, vocab_size: int) -> None:
    """Refuse files that would fail every request. `base` is called only if there are any."""
    if any((folder / name).exists() for name in TOKENIZER_FILES):
        for token_id in base().for_adapter(str(folder)).extra_stop_token_ids:
            if token_id >= vocab_size:
                message = f"Its stop token {token_id} is outside its vocabulary of {vocab_size}"
                raise AdapterError(message)


def _encode(
    encode_batch: Callable[..., list[tokenizers.Encoding]],
    text: str | tuple[str, str],
    add_special_tokens: bool,
) -> tokenizers.Encoding:
    with blaming_the_tokenizer():
        try:
            return encode_batch([text], add_special_tokens=add_special_tokens)[0]
        except (TypeError, UnicodeError):
            raise RequestError("The text is not valid Unicode", "prompt") from None


def _find_control_tokens(
    config: Mapping[str, Any], vocabulary: Vocabulary, templates: Mapping[str, str]
) -> tuple[str, ...]:
    """The special tokens, and the added ones that the config lists or else a template holds."""
    if not config.get("sanitize_control_tokens"):
        return ()
    listed = config.get("chat_control_tokens")
    if listed is None:
        listed = "".join(templates.values())
    return tuple(
        token.content
        for token in vocabulary.backend.get_added_tokens_decoder().values()
        if token.special or (token.content in listed and not token.content.isspace())
    )
