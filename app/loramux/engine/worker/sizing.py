"""What the settings left open: the device, the dtype, and how much memory to take."""

import bisect
import math
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from loramux.adapters.weights import MAX_LORA_RANK
from loramux.config import EngineSettings
from loramux.engine.scheduling.drafting.policy import DraftLimits
from loramux.engine.scheduling.scheduler import SchedulerLimits
from loramux.engine.worker.adapter_pages import MAX_ADAPTER_PAGES, count_adapter_slots
from loramux.errors import SettingsError
from loramux.models.blocks.parts import Parts
from loramux.models.layout import ShardLayout
from loramux.models.pages import PAGE_TOKENS, CacheShape
from loramux.models.spec import HEAD, ModelSpec

GIB = 2**30
_CPU_POOL_BYTES = GIB
_MOST_DEFAULT_TOKENS = 2**21  # only a tiny model's pool would hold more
_GPU_HEADROOM = 0.05  # of the card: for the graphs themselves, cuBLAS, NCCL and fragmentation
_GPU_BALANCED_ROWS, _CPU_BALANCED_ROWS = 256, 16
_CONTAINER_LIMITS = (  # under cgroups 2 and 1
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def choose_device(name: str, tp_rank: int = 0) -> torch.device:
    """`auto` and `cuda` give shard i the GPU i. A device with an index is taken as it is."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise SettingsError(f"device {name!r} is not a torch device: {error}", "device") from None
    if device.type != "cuda":
        return device
    index = tp_rank if device.index is None else device.index
    if index >= torch.cuda.device_count():
        found = f"torch sees {torch.cuda.device_count()} GPUs"
        raise SettingsError(f"Shard {tp_rank} needs cuda:{index}, but {found}", "device")
    return torch.device("cuda", index)


def choose_dtype(name: str, spec: ModelSpec, device: torch.device) -> torch.dtype:
    if name == "auto" and device.type == "cpu":
        name = "float32"
    elif name == "auto":
        name = "float16" if spec.checkpoint_dtype == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def choose_model_len(settings: EngineSettings, spec: ModelSpec) -> int:
    if (settings.max_model_len or 0) > spec.max_positions:
        message = f"max_model_len={settings.max_model_len} exceeds the model's {spec.max_positions}"
        raise SettingsError(message, "max_model_len")
    return settings.max_model_len or spec.max_positions


def count_batch_slots(settings: EngineSettings) -> int:
    """Every running sequence must be able to have a token in every step."""
    return min(settings.max_sequences, settings.max_batch_tokens)


def limit_scheduler(
    settings: EngineSettings,
    spec: ModelSpec,
    cache: CacheShape,
    num_pages: int,
    device: torch.device,
) -> SchedulerLimits:
    max_sequences = count_batch_slots(settings)
    return SchedulerLimits(
        max_sequences=max_sequences,
        max_batch_tokens=settings.max_batch_tokens,
        page_tokens=PAGE_TOKENS,
        max_adapter_pages=min(MAX_ADAPTER_PAGES, num_pages),
        num_adapter_slots=count_adapter_slots(max_sequences),
        host_cache_bytes=choose_host_cache_bytes(settings, device),
        caches_prefixes=settings.prefix_cache,
        cache=cache,
        long_rope_threshold=spec.attention[0].rope.long_threshold,
        balanced_tokens=_count_balanced_tokens(spec),
        drafts=_limit_drafts(settings, spec, cache, device),
    )


def _limit_drafts(
    settings: EngineSettings, spec: ModelSpec, cache: CacheShape, device: torch.device
) -> DraftLimits | None:
    # A recurrent state could not be taken back to before a rejected draft.
    if settings.speculation == "off" or cache.state_pages:
        return None
    weights = Counter[bool]()
    for site in spec.sites():
        if site == HEAD or spec.linear(site):
            weights[site.expert is not None] += math.prod(spec.shape(site) or ())
    return DraftLimits(
        max_draft_tokens=settings.max_draft_tokens,
        always=settings.speculation == "always",
        remembers_answers=settings.prefix_cache,  # without it, requests must share nothing
        balanced_rows=_CPU_BALANCED_ROWS if device.type == "cpu" else _GPU_BALANCED_ROWS,
        dense_weights=weights[False],
        expert_weights=weights[True],
        expert_density=spec.experts.experts_per_token / spec.num_experts if spec.experts else 1.0,
    )


def _count_balanced_tokens(spec: ModelSpec) -> int:
    """The batch size at which a step stops being bound by reading the weights.

    An H100 does about 256 operations for each byte that it reads, and each token does one for each
    byte of 16-bit weights. An expert sees only its share of the tokens.
    """
    sparsity = spec.num_experts // spec.experts.experts_per_token if spec.experts else 1
    return _GPU_BALANCED_ROWS * sparsity


def count_pages(settings: EngineSettings, parts: Parts) -> int:
    """How many pages this shard could hold. Call it once the weights are in place."""
    layout, device, dtype = parts.layout, parts.device, parts.dtype
    page_bytes = layout.page.count_elements(dtype) * dtype.itemsize
    if settings.pool_bytes:
        return settings.pool_bytes // page_bytes
    pool_bytes = _CPU_POOL_BYTES
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        pool_bytes = free_bytes - int(_GPU_HEADROOM * total_bytes)
        pool_bytes -= _working_bytes(settings, layout, dtype, device)
        if parts.checkpoint.is_quantized:  # a large step unpacks a matrix, in a graph or outside
            gate_up = 2 * layout.spec.intermediate_size * layout.spec.hidden_size
            pool_bytes -= 2 * gate_up * dtype.itemsize // layout.parallel.size
    cache = layout.page.describe(dtype)
    most_pages = _MOST_DEFAULT_TOKENS // PAGE_TOKENS * cache.pages_per_block
    most_pages += 2 * count_batch_slots(settings) * cache.state_pages
    return min(max(pool_bytes, 0) // page_bytes, most_pages)


def fit_model_len(
    settings: EngineSettings, spec: ModelSpec, cache: CacheShape, num_pages: int
) -> int:
    """The longest sequence to accept: the model's, unless the pool is too small for it."""
    wanted, max_chunk = choose_model_len(settings, spec), settings.max_batch_tokens
    lengths = range(1, wanted + 1)
    room = bisect.bisect(
        lengths, num_pages, key=lambda length: cache.count_pages(length, max_chunk)
    )
    if room < (settings.max_model_len or min(PAGE_TOKENS, wanted)):
        raise SettingsError(
            f"The pool holds {room} tokens, too few for a sequence of {wanted}. Raise pool_bytes, "
            "lower max_model_len, or free some of the device's memory",
            "pool_bytes",
        )
    return room


def choose_host_cache_bytes(settings: EngineSettings, device: torch.device) -> int:
    if settings.host_cache_bytes:
        return settings.host_cache_bytes
    if device.type == "cpu":
        return _CPU_POOL_BYTES
    return min(_host_memory_bytes() // 4 // settings.tensor_parallel, 32 * GIB)


def _host_memory_bytes() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    bounds = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # it holds "max" where there is no limit
            bounds.append(int(file.read_text()))
    return min(bounds)


def _working_bytes(
    settings: EngineSettings, layout: ShardLayout, dtype: torch.dtype, device: torch.device
) -> int:
    """A generous bound on what steps and tables take besides the weights and the pool."""
    spec, max_sequences = layout.spec, count_batch_slots(settings)
    widths = 8 * spec.hidden_size + 8 * spec.intermediate_size // layout.parallel.size
    widths += 6 * spec.num_layers * spec.layer_input_width
    row_bytes = widths * dtype.itemsize + 12 * MAX_LORA_RANK * 4
    activations = (
        settings.max_batch_tokens
        * (spec.experts.experts_per_token if spec.experts else 1)
        * row_bytes
    )
    cache = layout.page.describe(dtype)
    drafts = _limit_drafts(settings, spec, cache, device)
    num_sampled = drafts.count_most_sampled(max_sequences) if drafts else max_sequences
    logits = 8 * max(num_sampled, 256) * spec.vocab_size * 4
    tables = 4 * count_adapter_slots(max_sequences) * (MAX_ADAPTER_PAGES + 2 * layout.num_entries)
    num_tokens = max_sequences * choose_model_len(settings, spec)
    tokens = 4 * num_tokens + 4 * num_tokens // PAGE_TOKENS * (cache.pages_per_block + 3)
    copied_state = cache.state_pages * layout.page.count_elements(dtype) * dtype.itemsize
    # The activations twice: inside the graphs, and outside.
    return 2 * activations + logits + tables + tokens + copied_state
