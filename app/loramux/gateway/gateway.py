"""The one path that every request takes. HTTP routes and the Ray handle's methods all do this:

async with gateway.open(RequestRecord(actor, "sql")) as model:  # name -> version -> tokenizer
    prompt = await gateway.encode(model, "Some text")
    async with gateway.generate(model, Job(prompts=[prompt], params=params)) as generation:
        results = await generation.results()               # or: async for ... in .chunks()

For a conversation, `gateway.chat` takes the place of the last two steps.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from loramux.actor import Actor
from loramux.adapters.registry.mender import mending
from loramux.adapters.registry.splits import hash_user
from loramux.adapters.sources.parse import is_hub_id
from loramux.adapters.store.store import AdapterStore
from loramux.concurrency.tasks import Tasks
from loramux.config import Settings
from loramux.errors import DeadlineError, OverloadedError, RequestError, UnknownAdapterError
from loramux.gateway.admin import Admin
from loramux.gateway.chat import Chat
from loramux.gateway.controls import Controls
from loramux.gateway.generation import Generation
from loramux.gateway.grammar_check import GrammarCheck
from loramux.gateway.job import Job, Model, within_limit
from loramux.gateway.pooler import Pooler
from loramux.gateway.record import RequestRecord
from loramux.gateway.recorder import Recorder
from loramux.gateway.roster_copy import RosterCopy
from loramux.gateway.tokenizer_cache import TokenizerCache
from loramux.router.router import Router
from loramux.text.chat.plan import plan_chat
from loramux.text.chat.prompt import render_prompt
from loramux.text.conversation import Conversation
from loramux.text.prompts import as_token_ids
from loramux.text.sandbox import sandbox
from loramux.text.tokenizer import Tokenizer
from loramux.transport.engine_client import Connect, EngineClient
from loramux.transport.messages import Lease, Quota
from loramux.transport.router_client import RouterClient

MAX_PARALLEL_RENDERS = 4
"""Of adapters' own chat templates, each of which can hold a thread and a process for seconds."""

_Rendered = TypeVar("_Rendered")


class Gateway:
    """Create it inside the event loop that it will run on."""

    def __init__(
        self,
        settings: Settings,
        tokenizer: Tokenizer,
        max_positions: int,
        store: AdapterStore,
        router: Router,
        connect: Connect,
    ) -> None:
        self.settings = settings
        self.router, self.store = router, store
        self.tasks = Tasks()
        self.roster = RosterCopy(settings, router, self.tasks)
        self.admin = Admin(settings, self.roster, store, router, self.tasks)
        self.recorder, self.usage = Recorder(settings, store), store.usage
        self.tasks.spawn(self.recorder.flush_forever())
        self.max_model_len = settings.max_model_len or max_positions
        self.connect, self.controls = connect, Controls(router, connect)
        self.pooler = Pooler(self)
        if tokenizer.vocabulary:
            tokenizer.vocabulary.prepare_token_bytes()
        self._tokenizers = TokenizerCache(tokenizer, self.tasks)
        self._renderers = ThreadPoolExecutor(MAX_PARALLEL_RENDERS, "templates")
        self._grammars = GrammarCheck()
        sandbox()  # it starts now, so that no request waits for that
        self._engines: dict[str, EngineClient] = {}
        self._router_client = RouterClient(router)
        self.tasks.spawn(self._router_client.run())

    async def close(self) -> None:
        """Once its requests have ended: store the last of their usage and log."""
        self.tasks.cancel()
        await self.recorder.close()

    @contextlib.asynccontextmanager
    async def open(
        self, record: RequestRecord, deadline_s: float | None = None, user: str | None = None
    ) -> AsyncIterator[Model]:
        """Fix the version before any text is tokenised: an adapter may bring its own tokenizer.

        Leaving the block ends the request, which is then counted and logged.
        """
        async with contextlib.AsyncExitStack() as held:
            held.enter_context(self.recorder.recording(record))
            try:
                async with asyncio.timeout(deadline_s):
                    lease = await self._lease(held, record.actor, record.model or None, user)
                    record.lease, record.quota = lease, lease.quota
                    tokenizer = await mending(
                        self.router.mend, lambda: self._tokenizers.get(lease.adapter)
                    )
            except TimeoutError:
                message = f"The model was not ready within the deadline of {deadline_s} s"
                raise DeadlineError(message, "deadline_s") from None
            except OverloadedError:  # a lease is refused only for too many requests at once
                most = self.roster.terms(record.actor.tenant).max_concurrent_requests
                record.quota = Quota(most, num_requests=most or 0)
                raise
            record.ready_at = time.monotonic()
            name = lease.side or record.model or self.settings.base_name
            yield Model(name, lease, tokenizer, lease.max_model_len or self.max_model_len, record)

    async def encode(
        self, model: Model, prompt: str | Sequence[int], add_special_tokens: bool = True
    ) -> list[int]:
        if not isinstance(prompt, str):
            return as_token_ids(prompt)
        model.check_text_length(len(prompt))
        return await asyncio.to_thread(model.tokenizer.encode, prompt, add_special_tokens)

    async def encode_chat(self, model: Model, conversation: Conversation) -> list[int]:
        conversation = dataclasses.replace(conversation, chat_format=self.settings.chat_format)
        prompt = await self.render(model, partial(render_prompt, conversation))
        return await self.encode(model, prompt, conversation.add_special_tokens)

    async def encode_messages(
        self, model: Model, messages: Sequence[Mapping[str, Any]]
    ) -> list[int]:
        """Messages that go to the chat template as they are, as in `LLM.chat`."""
        prompt = await self.render(model, lambda tokenizer: tokenizer.render_chat(messages))
        return await self.encode(model, prompt, add_special_tokens=False)

    @contextlib.asynccontextmanager
    async def generate(self, model: Model, job: Job) -> AsyncIterator[Generation]:
        """Leaving the block aborts whatever still runs."""
        if job.grammar and job.params.min_tokens:
            raise RequestError(
                "min_tokens cannot be honoured with response_format, a forced call or a strict "
                "tool, where the grammar decides when the output ends",
                "min_tokens",
            )
        for prompt in job.prompts:
            model.check_fits(prompt, job.params)
        job = within_limit(job, model)
        if prediction := job.params.prediction:
            encode = partial(model.tokenizer.encode_prediction, prediction, model.max_model_len)
            job = dataclasses.replace(
                job,
                params=job.params.model_copy(update={"prediction": ()}),
                predicted_token_ids=await asyncio.to_thread(encode),
            )
        grammar = await self._grammars.write(job.grammar) if job.grammar else None
        mend = self.router.mend
        generation = Generation(model, job, grammar, self._router_client, self._engine, mend)
        async with generation:
            yield generation

    @contextlib.asynccontextmanager
    async def chat(self, model: Model, conversation: Conversation, job: Job) -> AsyncIterator[Chat]:
        """As `generate`, for a job whose prompt and grammar follow from the conversation."""
        conversation = dataclasses.replace(conversation, chat_format=self.settings.chat_format)
        plan = await self.render(model, partial(plan_chat, conversation))
        prompt = await self.encode(model, plan.prompt, conversation.add_special_tokens)
        job = dataclasses.replace(
            job,
            prompts=[job.truncate(prompt, model.max_model_len)],
            params=plan.with_stops(job.params_for(prompt, model.max_model_len)),
            grammar=plan.grammar,
            text=plan.keeping_markers(job.text),
        )
        async with self.generate(model, job) as generation:
            yield Chat(plan, generation)

    async def _lease(
        self, held: contextlib.AsyncExitStack, actor: Actor, model: str | None, user: str | None
    ) -> Lease:
        """As in LoRAX, an unknown name may be a hub id: the base's, or an adapter's to load."""
        ask = partial(self._router_client.lease, actor.tenant, user_hash=hash_user(user))
        try:
            return await held.enter_async_context(ask(model))
        except UnknownAdapterError:
            if model is None or "@" in model or not is_hub_id(model):
                raise
            if model == self.settings.model:
                model = None
            elif not await self.admin.add_from_hub(actor, model):
                raise
        return await held.enter_async_context(ask(model))

    async def render(self, model: Model, render: Callable[[Tokenizer], _Rendered]) -> _Rendered:
        """Run work that may use the model's chat template, off the event loop."""
        threads = None if model.tokenizer.trusted_templates else self._renderers
        return await asyncio.get_running_loop().run_in_executor(threads, render, model.tokenizer)

    def _engine(self, replica: str) -> EngineClient:
        if replica not in self._engines:
            self._engines[replica] = EngineClient(replica, self.connect)
            self.tasks.spawn(self._run_engine_client(replica))
        return self._engines[replica]

    async def _run_engine_client(self, replica: str) -> None:
        try:
            await self._engines[replica].run()
        finally:
            del self._engines[replica]
        await self.router.suspend(replica)  # even if no request was on it, /health must know
