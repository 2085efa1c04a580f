"""`LLM`: adapters by name and prompts as text, over an engine that knows versions and tokens."""

import itertools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from loramux.adapters.peft.summary import require_heads
from loramux.adapters.ref import AdapterRef
from loramux.adapters.registry.catalogue import Catalogue
from loramux.adapters.sources.parse import parse_source
from loramux.adapters.sources.source import Source
from loramux.adapters.sources.tensors import TensorSource
from loramux.adapters.tasks import Pooling
from loramux.config import DEFAULT_HEADS, DEFAULT_MODEL, EngineSettings
from loramux.engine.distributed.shard_group import ShardGroup
from loramux.engine.local import LocalEngine
from loramux.engine.messages import NO_TOKENS, Request
from loramux.errors import RequestError, UnavailableError
from loramux.llm.driver import Driver
from loramux.models.checkpoint import open_checkpoint
from loramux.results import Classification, Completion, TextEmbedding
from loramux.sampling import SamplingParams
from loramux.standby import parts_at_level, parts_with_tags
from loramux.text.pooling import PooledJob, Result, classifying, embedding
from loramux.text.prompts import as_token_ids, is_batch
from loramux.text.tokenizer import Tokenizer, vet_tokenizer_files
from loramux.text.transcript import Transcript

Text = str | Sequence[int]
Prompt = Text | Tensor
"""Text, token ids, or embeddings of shape [tokens, hidden size]."""
Messages = Sequence[Mapping[str, Any]]


class LLM:
    """A base model and its adapters. `settings` are those of one engine, such as `dtype`.

    Any thread may call it; the calls run one at a time.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        adapters: Mapping[str, str | Path] | None = None,
        **settings: Any,
    ) -> None:
        parsed = EngineSettings.parse({"model": os.fspath(model), **settings})
        local = LocalEngine(parsed)
        folder = tempfile.TemporaryDirectory(prefix="loramux-", ignore_cleanup_errors=True)
        self._shut_down = weakref.finalize(self, _shut_down, local, folder)
        self._engine, self._driver = local.engine, Driver(local.engine)
        self._lock = threading.RLock()
        self._request_ids = map(str, itertools.count())
        description = self._engine.description
        self._tokenizer = tokenizer = Tokenizer.load(description)
        self._adapter_tokenizers: dict[str, Tokenizer] = {}
        base = open_checkpoint(description, parsed.random_weights)
        assert isinstance(self._engine.shards, ShardGroup)
        forks = self._engine.shards.local.fork_server
        vet = partial(vet_tokenizer_files, lambda: tokenizer)
        self._catalogue = Catalogue(folder.name, base, parsed.model, forks, vet)
        self._has_default_heads = parsed.medusa is not None
        heads = {DEFAULT_HEADS: parsed.medusa} if parsed.medusa else {}
        try:
            self.load_adapters({**(adapters or {}), **heads})
            if heads:
                require_heads(self._catalogue.describe(DEFAULT_HEADS))
        except BaseException:
            self.close()  # a notebook keeps the traceback, and through it the device's memory
            raise

    @property
    def adapters(self) -> dict[str, str]:
        """The version of each loaded adapter, by name."""
        return dict(self._catalogue.versions)

    def load_adapter(self, name: str, source: str | Path) -> str:
        """Copy in an adapter from a folder, `hf://` or `s3://`, and return its version.

        An existing name is replaced. On `AdapterError`, which names the cause, nothing changes.
        """
        return self.load_adapters({name: source})[name]

    def load_adapters(self, sources: Mapping[str, str | Path]) -> dict[str, str]:
        """Load many in parallel: all of them, or on an error none."""
        return self._put({name: parse_source(sources[name]) for name in sources})

    def load_adapter_tensors(self, name: str, config: Any, state_dict: Mapping[str, Tensor]) -> str:
        """Load a trainer's `LoraConfig` and `get_peft_model_state_dict(model)`."""
        return self._put({name: TensorSource(config, state_dict)})[name]

    def compose_adapter(self, name: str, weights: Mapping[str, float]) -> str:
        """Make an adapter whose delta is the exact weighted sum of the named ones' deltas."""
        with self._exclusive():
            return self._put({name: self._catalogue.composition(weights)})[name]

    def unload_adapter(self, name: str) -> None:
        with self._exclusive():
            self._forget(self._catalogue.remove(name))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        adapter: str | Sequence[str | None] | None = None,
        *,
        progress: bool = True,
    ) -> list[Completion]:
        """Continue each prompt. `params` and `adapter` are one for all, or one for each.

        A progress bar appears on a terminal once the batch has taken two seconds.
        """
        batch = _list_prompts(prompts)
        each_params = _one_each(params or SamplingParams(), len(batch), "params")
        with self._exclusive():
            names = _one_each(adapter, len(batch), "adapter")
            jobs = [self._prepare(*job) for job in zip(batch, each_params, names, strict=True)]
            self._driver.complete(jobs, progress)
        return [transcript.result() for _, transcript in jobs]

    def chat(
        self,
        conversations: Messages | Sequence[Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        adapter: str | Sequence[str | None] | None = None,
        *,
        progress: bool = True,
    ) -> list[Completion]:
        """Answer one list of messages, or several, each under its adapter's chat template."""
        is_one = any(isinstance(message, Mapping) for message in conversations)
        batch: list[Any] = [conversations] if is_one else list(conversations)
        with self._exclusive():
            names = _one_each(adapter, len(batch), "adapter")
            prompts = [
                self._resolve(name)[1].encode_chat(messages)
                for messages, name in zip(batch, names, strict=True)
            ]
            return self.generate(prompts, params, names, progress=progress)

    def sleep(self, level: int = 1) -> None:
        """Give the device's memory back: at level 0 the pool's, and otherwise the weights' too."""
        with self._exclusive():
            self._driver.give_back(self._engine.standby.given_back | parts_at_level(level))

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Take it again: all of it, or just `weights` or `kv_cache`. Adapters are as they were."""
        with self._exclusive():
            self._driver.give_back(self._engine.standby.given_back - parts_with_tags(tags))

    def classify(
        self,
        prompts: Text | Sequence[Text],
        adapter: str | Sequence[str],
        *,
        progress: bool = True,
    ) -> list[Classification]:
        """Score each prompt with a classifier or a reward model: one for all, or one for each."""
        return self._pool(prompts, adapter, classifying, progress)

    def embed(
        self,
        prompts: Text | Sequence[Text],
        adapter: str | Sequence[str | None] | None = None,
        pooling: Pooling | None = None,
        *,
        prompt_name: str | None = None,
        progress: bool = True,
    ) -> list[TextEmbedding]:
        """Make a vector of length 1 for each prompt.

        `pooling` is by default the adapter's own, or else the last token. `prompt_name` picks one
        of the prefixes that sentence-transformers saved with the adapter, such as `query`.
        """
        prepare = partial(embedding, pooling=pooling, prompt_name=prompt_name)
        return self._pool(prompts, adapter, prepare, progress)

    def close(self) -> None:
        """Free the device's memory, the copies of adapters, and any shard processes."""
        with self._lock:
            if self._shut_down.alive:
                self._driver.close()
                self._shut_down()
                del self._engine, self._driver

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            if not self._shut_down.alive:
                raise UnavailableError("This LLM has been closed")
            self._driver.settle()
            yield

    def _put(self, sources: Mapping[str, Source]) -> dict[str, str]:
        with self._exclusive():
            self._forget(self._catalogue.put(sources))
            if self._has_default_heads and DEFAULT_HEADS in sources:
                self._engine.set_pinned((), self._catalogue.find(DEFAULT_HEADS))
                self._driver.finish_transfers()
            return {name: self._catalogue.versions[name] for name in sources}

    def _resolve(self, name: str | None) -> tuple[AdapterRef | None, Tokenizer]:
        if name is None:
            return None, self._tokenizer
        ref = self._catalogue.find(name)
        if ref.version not in self._adapter_tokenizers:
            self._adapter_tokenizers[ref.version] = self._tokenizer.for_adapter(ref.location)
        return ref, self._adapter_tokenizers[ref.version]

    def _pool(
        self, prompts: Any, adapter: Any, prepare: Callable[..., PooledJob[Result]], progress: bool
    ) -> list[Result]:
        batch, jobs, work = _list_prompts(prompts), [], []
        with self._exclusive():
            describe = cache(self._catalogue.describe)
            for prompt, name in zip(batch, _one_each(adapter, len(batch), "adapter"), strict=True):
                ref, tokenizer = self._resolve(name)
                jobs.append(job := prepare(prompt, describe(name) if ref else None, tokenizer))
                request = Request(
                    id=next(self._request_ids),
                    prompt_token_ids=job.token_ids,
                    params=NO_TOKENS,
                    adapter=ref,
                    readout=job.readout,
                )
                work.append((request, _new_transcript(request, tokenizer)))
            self._driver.complete(work, progress)
        return [job.result(transcript) for job, (_, transcript) in zip(jobs, work, strict=True)]

    def _forget(self, versions: Iterable[str]) -> None:
        for version in versions:
            self._engine.forget(version)
            self._adapter_tokenizers.pop(version, None)

    def _prepare(
        self, prompt: Prompt, params: SamplingParams, name: str | None
    ) -> tuple[Request, Transcript]:
        ref, tokenizer = self._resolve(name)
        embeddings = None
        if isinstance(prompt, str):
            token_ids = tokenizer.encode(prompt)
        elif isinstance(prompt, Tensor) and prompt.is_floating_point():
            token_ids, embeddings = [0] * len(prompt), prompt.detach().cpu()
        else:
            token_ids = as_token_ids(prompt)
        request = Request(
            id=next(self._request_ids),
            prompt_token_ids=token_ids,
            params=tokenizer.add_stop_tokens(params),
            adapter=ref,
            prompt_embeddings=embeddings,
            predicted_token_ids=tokenizer.encode_prediction(
                params.prediction, self._engine.limits.max_model_len
            ),
        )
        return request, _new_transcript(request, tokenizer)


def _new_transcript(request: Request, tokenizer: Tokenizer) -> Transcript:
    version = request.adapter.version if request.adapter else None
    return Transcript(tokenizer, request.params, len(request.prompt_token_ids), version)


def _shut_down(local: LocalEngine, folder: tempfile.TemporaryDirectory[str]) -> None:
    with folder:
        local.close()


def _list_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, Tensor):
        is_one = prompts.dim() <= (2 if prompts.is_floating_point() else 1)
    else:
        is_one = not is_batch(prompts)
    return [prompts] if is_one else list(prompts)


def _one_each(value: Any, count: int, name: str) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries for {count} prompts", name)
    return list(value)
