"""Settings, parsed once into a frozen object. YAML, flags and `LLM(...)` share these names."""

import os
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from loramux.errors import SettingsError, explain, suggest

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TENANT = "default"
"""Owns the shared adapters, and is the caller on a server without keys."""
DEFAULT_HEADS = "default-heads"
"""The adapter that the `medusa` setting registers."""

_Item = TypeVar("_Item")

_SIZE = re.compile(r"(\+?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d\d?)?)\s*([A-Za-z]*)")
_DTYPE_SPELLINGS = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
}


def _read_size(value: object) -> object:
    """Spell a size as pydantic does, which knows neither Kubernetes' `64Mi` nor its `129e6`.

    pydantic also reads a size's beginning only, and would take `1,024 MiB` for one byte.
    """
    if not isinstance(value, str | float | bool):
        return value
    if match := _SIZE.fullmatch(str(value).strip()):
        amount, unit = Decimal(match[1]), match[2]
        if unit or amount == int(amount):
            return f"{amount:f}{unit}{'B' if unit.lower().endswith('i') else ''}"
    raise ValueError(f"{value!r} is not a size; write one as 1536MiB, 1.5Gi or in bytes")


def _empty_if_null(empty: object) -> BeforeValidator:
    """YAML reads a list or a mapping whose entries are all commented out as null."""
    return BeforeValidator(lambda value: empty if value is None else value)


def _expand_home(value: object) -> object:
    """Text stays text, since it may be a hub id or a URL."""
    if not isinstance(value, str | Path):
        return value
    text = os.path.expanduser(value)  # noqa: PTH111 - pathlib would spoil a URL
    if not text.strip() or "\0" in text:
        raise ValueError("it is blank, or holds a NUL")  # a blank path is the working folder
    if text.startswith("~"):
        raise ValueError("it begins with the home folder of an unknown user")
    return text


Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_read_size)]
Location = Annotated[str, BeforeValidator(_expand_home)]
"""A path, a hub id or a URL."""
UserPath = Annotated[Path, BeforeValidator(_expand_home), AfterValidator(Path.absolute)]
Listed = Annotated[list[_Item], _empty_if_null([])]
Named = Annotated[dict[str, _Item], _empty_if_null({})]

ChatFormatName = Literal[
    "hermes",
    "qwen_xml",
    "llama3",
    "mistral",
    "mistral_list",
    "phi",
    "granite",
    "gemma",
    "lfm2",
    "harmony",
    "fallback",
]

_STRICT = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)


class EngineSettings(BaseModel):
    """What one engine needs: a model, its devices and its memory."""

    model_config = _STRICT

    model: str = Field(DEFAULT_MODEL, min_length=1, description="A Hugging Face id or a folder")
    revision: str | None = Field(None, description="The model's branch, tag or commit")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto is float32 on a CPU, and the checkpoint's 16-bit type elsewhere"
    )
    quantization: Literal["auto", "fp8", "nf4"] = Field(
        "auto", description="auto is as the checkpoint says; the others quantise a 16-bit one"
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        "auto", description="auto is `dtype`; fp8 holds nearly twice the tokens"
    )
    device: str = Field("auto", description="A torch device; auto is a GPU if there is one")
    tensor_parallel: PositiveInt = Field(1, description="Shards that each replica is split into")
    lora_sharding: Literal["replicated", "full"] = Field(
        "replicated", description="full replicates no adapter weight, but adds collectives"
    )
    pool_bytes: Size | None = Field(
        None, description="Each shard's memory for KV and adapters; default: what the GPU has left"
    )
    host_cache_bytes: Size | None = Field(
        None, description="Each shard's host memory for packed adapters"
    )
    max_model_len: Annotated[int, Field(ge=2)] | None = Field(
        None, description="Most tokens of prompt and output together; default: the model's"
    )
    max_sequences: PositiveInt = Field(256, description="Most requests that one replica runs")
    max_batch_tokens: PositiveInt = Field(2048, description="Most tokens in one step")
    prefix_cache: bool = Field(True, description="Reuse the KV of prompts that begin alike")
    cuda_graphs: bool = Field(True, description="Replay steps as CUDA graphs on a GPU")
    deterministic: bool = Field(
        False, description="A request's tokens and logprobs have the same bits in any batch"
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = Field(
        "raw_logprobs", description="The model's own, or those of the distribution that was sampled"
    )
    speculation: Literal["auto", "always", "off"] = Field(
        "auto", description="Decode several tokens a step from guesses: auto does so when it pays"
    )
    max_draft_tokens: int = Field(
        7, ge=1, le=32, description="Most guessed tokens of a sequence in a step"
    )
    medusa: Location | None = Field(
        None, description="A source of Medusa heads for requests whose adapter has none"
    )
    random_weights: bool = Field(
        False, description="For benchmarks: draw the base weights instead of reading them"
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, raising a `SettingsError` that names the first bad one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise SettingsError(*_explain_without_keys(error, cls)) from None

    @model_validator(mode="after")
    def _check_medusa(self) -> Self:
        if self.medusa and self.speculation == "off":
            raise ValueError("medusa has no effect while speculation is off; set that to auto")
        return self

    @field_validator("speculation", mode="before")
    @classmethod
    def _accept_yamls_off(cls, value: object) -> object:
        return "off" if value is False else value

    @field_validator("dtype", mode="before")
    @classmethod
    def _accept_short_dtypes(cls, value: object) -> object:
        if not isinstance(value, str):
            value = str(value)  # a torch.dtype
        name = value.lower().removeprefix("torch.")
        return _DTYPE_SPELLINGS.get(name, name)

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: str) -> str:
        _expand_home(model)  # but it stays as given, since it is also the model's id
        return model

    @field_validator("model", "device", mode="before")
    @classmethod
    def _accept_paths_and_devices(cls, value: object) -> object:
        return str(value) if isinstance(value, Path) or type(value).__name__ == "device" else value


class TenantTerms(BaseModel):
    """What one user of a shared server may do: its share, its limits and its sources."""

    model_config = _STRICT

    admin: bool = Field(False, description="Changes the shared adapters; sees metrics and status")
    weight: PositiveFloat = Field(1.0, description="Its share of the tokens under contention")
    max_concurrent_requests: PositiveInt | None = Field(None, description="Most requests at once")
    tokens_per_minute: PositiveInt | None = Field(None, description="Prompt and output together")
    max_adapter_bytes: Size | None = Field(None, description="The size of all its adapters' files")
    allowed_sources: Listed[Location] = Field(
        [], description="Prefixes of sources that it may name"
    )
    adapter_dirs: Listed[UserPath] = Field([], description="Folders of adapters that it alone sees")

    @model_validator(mode="after")
    def _check_folders(self) -> Self:
        if self.admin and self.adapter_dirs:
            raise ValueError(
                "an admin's adapters are the shared ones; use the server's adapter_dirs"
            )
        return self


class TenantSettings(TenantTerms):
    """A tenant in the settings, with its keys."""

    keys: Listed[SecretStr] = Field([], description="API keys")
    keys_env: str | None = Field(None, description="A variable that holds keys, between commas")
    keys_file: UserPath | None = Field(None, description="A file that holds keys, one to a line")


class Settings(EngineSettings):
    """What a server needs besides: its replicas, its adapters and its users."""

    served_name: str | None = Field(None, description="The base model's id; default: `model`")
    chat_format: ChatFormatName | None = Field(
        None, description="How the models write tool calls; default: as each chat template shows"
    )
    replicas: PositiveInt = Field(1, description="Engine replicas, or the fewest when autoscaling")
    max_replicas: PositiveInt | None = Field(None, description="Autoscale up to this many")
    scale_down_delay_s: PositiveFloat = Field(
        300.0, description="How long the load stays low before a replica is removed"
    )
    ingress_replicas: PositiveInt = Field(1, description="Processes that answer HTTP")
    max_queued_requests: PositiveInt = Field(
        4096, description="Most sequences that one tenant has waiting in the router"
    )
    step_timeout_s: PositiveFloat = Field(
        120.0, description="A replica whose step takes longer is taken for hung, and replaced"
    )
    drain_timeout_s: PositiveFloat = Field(
        300.0, description="How long running requests get to finish when a replica or server stops"
    )
    adapters: Named[Location] = Field({}, description="Adapters to register, as name to source")
    adapter_dirs: Listed[UserPath] = Field(
        [], description="Folders of adapters, loaded on first use"
    )
    allowed_sources: Listed[Location] = Field(
        [], description="Prefixes of sources that HTTP may name"
    )
    state_dir: Location | None = Field(None, description="A folder or S3 URL for the adapter store")
    replace_on_load: bool = Field(
        False, description="Let vLLM's and SGLang's load routes swap an existing name"
    )
    keep_versions: int = Field(10, ge=2, description="How many versions of each name are kept")
    keep_request_log_days: int = Field(
        30, ge=0, le=36_500, description="How long the request log is kept; 0 writes none"
    )
    otlp_endpoint: Annotated[str, Field(pattern=r"^https?://[^\s/]\S*$")] | None = Field(
        None, description="An OTLP/HTTP collector that gets each request's spans"
    )
    tenants: dict[str, TenantSettings] = Field({}, description="Users; with none, no key is needed")
    allow_open_access: bool = Field(
        False, description="Let a server without tenants listen beyond this machine"
    )
    allow_open_metrics: bool = Field(
        False, description="Give the inference gateway's metrics to a scraper that has no key"
    )
    host: str = Field("127.0.0.1", description="The address that `loramux serve` listens on")
    port: int = Field(8000, ge=1, le=65535, description="The port that `loramux serve` listens on")

    @property
    def base_name(self) -> str:
        """The id under which clients ask for the base model."""
        return self.served_name or self.model

    @property
    def configured_adapters(self) -> dict[str, str]:
        """Every name that the settings register, with its source."""
        return self.adapters | ({DEFAULT_HEADS: self.medusa} if self.medusa else {})

    @field_validator("tenants", mode="before")
    @classmethod
    def _check_tenants(cls, tenants: object) -> object:
        if tenants is None:  # unlike other empty mappings, this one would open the server to all
            raise ValueError("it has no entries. To serve without API keys, remove it")
        if not isinstance(tenants, Mapping):
            return tenants
        for number, tenant in enumerate(tenants.values(), 1):
            if not isinstance(tenant, Mapping | TenantSettings):  # then its name may be a key
                raise ValueError(f"entry {number} has no settings; write NAME: {{keys: [KEY]}}")
        return tenants

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_replicas is not None and self.max_replicas < self.replicas:
            raise ValueError("max_replicas is less than replicas")
        if "default" in self.tenants and not self.tenants["default"].admin:
            raise ValueError(
                "The tenant 'default' owns the shared adapters, so it must be an admin"
            )
        return self


def _explain_without_keys(error: ValidationError, kind: type[BaseModel]) -> tuple[str, str | None]:
    """A misplaced comma or colon turns an API key into a name among a tenant's settings."""
    first, known = error.errors()[0], TenantSettings.model_fields
    if first["loc"][:1] != ("tenants",):
        return explain(error, kind.model_fields)
    if first["type"] in ("extra_forbidden", "invalid_key"):
        _, tenant, name = map(str, first["loc"])
        if not (re.fullmatch(r"[a-z_]+", name.replace("-", "_")) and suggest(name, known)):
            message = (
                f"The tenant {tenant!r} has an unknown setting, not shown here in case it is a "
                f"key. The settings are {', '.join(known)}"
            )
            return message, f"tenants.{tenant}"
    return explain(error, known)
