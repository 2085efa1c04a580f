"""The fields that every generating route takes, in OpenAI's dialects and in Anthropic's."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated

from pydantic import Field

from loramux.api.body import Body, Reference
from loramux.api.caller import Caller
from loramux.gateway.job import Job, Model
from loramux.sampling import SamplingParams


class JobBody(Body):
    """`SamplingParams` checks the ranges of its fields."""

    model: Reference | None = None
    stream: bool = False

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    cache_salt: str = Field("", max_length=1024)
    deadline_s: Annotated[float, Field(gt=0, le=86_400)] | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)

    @property
    def end_user(self) -> str | None:
        """One user stays on one side of a split."""
        return None

    def open(self, call: Caller) -> AbstractAsyncContextManager[Model]:
        """The model that this request is for."""
        return call.open(self.model, self.deadline_s, user=self.end_user)

    def name_in_reply(self, call: Caller, model: Model) -> str:
        return model.side or self.model or call.gateway.settings.base_name

    def job(self, params: SamplingParams) -> Job:
        """All of it but the prompts and the grammar."""
        return Job(
            params=params,
            cache_salt=self.cache_salt,
            deadline_s=self.deadline_s,
            priority=self.priority,
        )

    def sampling_params(self, **overrides: object) -> SamplingParams:
        """From the body's fields of the same names."""
        given = {name: getattr(self, name, None) for name in SamplingParams.model_fields}
        values = given | overrides
        if values["stop"] == "":
            del values["stop"]
        return SamplingParams(
            **{name: value for name, value in values.items() if value is not None}
        )
