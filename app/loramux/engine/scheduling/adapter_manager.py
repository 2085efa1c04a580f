"""Where each adapter is (the store, host memory, the pool), and when it moves.

This is bookkeeping only, on shard 0. Each shard's `AdapterLoader` moves the bytes.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from loramux.adapters.ref import AdapterRef
from loramux.adapters.tasks import Task
from loramux.adapters.weights import HeadsShape
from loramux.engine.messages import EngineCounters
from loramux.engine.scheduling.page_pool import PagePool
from loramux.errors import LoramuxError

MAX_READS = 8
MAX_UPLOADS = 8

_log = logging.getLogger(__name__)


class PackedInfo(NamedTuple):
    """What scheduling needs to know of a packed adapter."""

    num_pages: int
    host_bytes: int
    vocab_size: int
    invocation_token_ids: tuple[int, ...]
    heads: HeadsShape | None = None
    changes_model: bool = True
    """False for Medusa heads alone, whose requests run as the base model's."""
    task: Task = "generate"


class Transfer(NamedTuple):
    """A read or an upload that has ended on every shard."""

    version: str
    duration_s: float
    info: PackedInfo | None = None
    error: LoramuxError | None = None


class Loader(Protocol):
    """Moves adapters on every shard, in the background. One transfer at a time for a version."""

    def read(self, ref: AdapterRef) -> None: ...
    def upload(self, version: str, slot: int, pages: list[int]) -> None: ...
    def drop(self, version: str) -> None: ...
    def poll(self) -> list[Transfer]: ...


@dataclass(eq=False)
class Adapter:
    """One version, for as long as a request wants it or some tier holds it."""

    ref: AdapterRef
    info: PackedInfo | None = None
    error: LoramuxError | None = None
    num_requests: int = 0
    num_running: int = 0
    forgotten: bool = False
    in_host: bool = False
    uploading: bool = False
    load_s: float = 0.0
    """The time of all its reads and uploads."""
    slot: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def resident(self) -> bool:
        return bool(self.pages) and not self.uploading


class AdapterManager:
    """Keeps wanted adapters moving towards the pool, and idle ones there until room is needed."""

    def __init__(
        self,
        loader: Loader,
        pool: PagePool,
        num_slots: int,
        host_capacity_bytes: int,
        counters: EngineCounters,
        on_forgotten: Callable[[str], None],
    ) -> None:
        self._loader = loader
        self._pool = pool
        self._host_capacity_bytes = host_capacity_bytes
        self._counters = counters
        self._on_forgotten = on_forgotten
        self._max_pins = num_slots // 4
        self._free_slots = list(range(num_slots - 1, 0, -1))  # slot 0 is the base model's
        self._adapters: dict[str, Adapter] = {}
        self._wanted: dict[Adapter, None] = {}  # not yet in the pool, in order of asking
        self._host: OrderedDict[Adapter, int] = OrderedDict()  # bytes, least recently used first
        self._idle: OrderedDict[Adapter, None] = OrderedDict()
        self._reading: set[Adapter] = set()
        self._uploading: set[Adapter] = set()
        self._pins: dict[Adapter, bool] = {}  # whether the pin has been granted yet
        self.host_bytes = 0
        self.num_pages = 0

    def acquire(self, ref: AdapterRef) -> Adapter:
        """A request has arrived for this version. `release` must follow."""
        adapter = self._find(ref)
        adapter.num_requests += 1
        self._settle(adapter)
        return adapter

    def release(self, adapter: Adapter) -> None:
        adapter.num_requests -= 1
        self._settle(adapter)

    def start_running(self, adapter: Adapter) -> None:
        """Hold a resident adapter's pages. `stop_running` must follow."""
        adapter.num_running += 1
        self._settle(adapter)

    def stop_running(self, adapter: Adapter) -> None:
        adapter.num_running -= 1
        self._settle(adapter)

    def set_pinned(self, refs: Collection[AdapterRef]) -> None:
        earlier = self._pins
        self._pins = {pin: earlier.get(pin, False) for pin in map(self._find, refs)}
        for adapter in earlier | self._pins:
            self._settle(adapter)

    def find_pinned(self, ref: AdapterRef) -> Adapter | None:
        """That adapter, if it is in the pool to stay."""
        adapter = self._adapters.get(ref.version)
        return adapter if adapter and adapter.resident and adapter in self._pins else None

    def forget(self, version: str) -> None:
        """Drop a version from every tier as soon as nothing uses it."""
        if adapter := self._adapters.get(version):
            adapter.forgotten = True
            self._pins.pop(adapter, None)
            self._settle(adapter)
        else:
            self._on_forgotten(version)

    def vacate_pool(self, idle: Callable[[], None]) -> None:
        """Evict every adapter; none may be running. The pinned ones return at the next `update`."""
        while self._reading or self._uploading:
            for transfer in self._loader.poll():
                self._finish(transfer)
            idle()
        pinned = [pin.ref for pin in self._pins]
        self.set_pinned(())
        while self._idle:
            self._pool.evict(next(iter(self._idle)))
        self.set_pinned(pinned)

    def can_upload(self) -> bool:
        return len(self._uploading) < MAX_UPLOADS and bool(self._free_slots or self._idle)

    def upload(self, adapter: Adapter) -> None:
        """Start paging in an adapter from host memory. The caller has checked that it fits."""
        assert adapter.info and adapter.in_host and not adapter.pages
        if not self._free_slots:
            self._pool.evict(next(iter(self._idle)))
        adapter.pages = self._pool.allocate(adapter.info.num_pages)
        adapter.slot = self._free_slots.pop()
        adapter.uploading = True
        self.num_pages += len(adapter.pages)
        self._uploading.add(adapter)
        self._host.move_to_end(adapter)
        self._loader.upload(adapter.ref.version, adapter.slot, adapter.pages)
        self._settle(adapter)

    def update(self) -> None:
        """Take note of the transfers that have ended, and start the next ones."""
        if self._reading or self._uploading:
            for transfer in self._loader.poll():
                self._finish(transfer)
        self._trim_host_cache()
        waiting_bytes = sum(self._host.get(adapter, 0) for adapter in self._wanted)
        has_room = waiting_bytes < self._host_capacity_bytes
        for adapter in list(self._wanted):
            if adapter.in_host:
                if adapter in self._pins:
                    self._page_in_pin(adapter)
            elif has_room and len(self._reading) < MAX_READS and adapter not in self._reading:
                self._reading.add(adapter)
                self._loader.read(adapter.ref)

    @property
    def is_uploading(self) -> bool:
        return bool(self._uploading)

    @property
    def has_work(self) -> bool:
        return bool(self._reading or self._uploading or self._wanted)

    def versions(self, test: Callable[[Adapter], object]) -> frozenset[str]:
        return frozenset(version for version, adapter in self._adapters.items() if test(adapter))

    def _find(self, ref: AdapterRef) -> Adapter:
        adapter = self._adapters.get(ref.version)
        if adapter is None:
            adapter = self._adapters[ref.version] = Adapter(ref)
        return adapter

    def _page_in_pin(self, adapter: Adapter) -> None:
        assert adapter.info
        if not self._grant_pin(adapter):
            self._settle(adapter)
        elif self.can_upload() and adapter.info.num_pages <= self._pool.num_available:
            self.upload(adapter)

    def _grant_pin(self, adapter: Adapter) -> bool:
        """Pins may take half of the pool. One that would take more is dropped."""
        if not self._pins[adapter]:
            held = [pin for pin, granted in self._pins.items() if granted or pin is adapter]
            pages = sum(pin.info.num_pages for pin in held if pin.info)
            if len(held) > self._max_pins or 2 * pages > self._pool.num_pages:
                _log.warning("Version %s stays unpinned, for lack of room", adapter.ref.version)
                del self._pins[adapter]
                return False
            self._pins[adapter] = True
        return True

    def _finish(self, transfer: Transfer) -> None:
        adapter = self._adapters[transfer.version]
        adapter.load_s += transfer.duration_s
        if adapter.uploading:
            adapter.uploading = False
            self._uploading.remove(adapter)
            self._counters.adapter_uploads += 1
            self._counters.adapter_upload_s += transfer.duration_s
        elif transfer.info:
            self._reading.remove(adapter)
            adapter.info, adapter.in_host = transfer.info, True
            self._host[adapter] = transfer.info.host_bytes
            self.host_bytes += transfer.info.host_bytes
            self._counters.adapter_reads += 1
            self._counters.adapter_read_s += transfer.duration_s
        else:
            # Its requests fail, and a later one starts afresh: the cause may have passed by then.
            self._reading.remove(adapter)
            self._loader.drop(transfer.version)  # other shards may have succeeded
            adapter.error = transfer.error
            del self._adapters[transfer.version], self._wanted[adapter]
            self._pins.pop(adapter, None)
            if adapter.forgotten:
                self._on_forgotten(transfer.version)
            return
        self._settle(adapter)

    def _settle(self, adapter: Adapter) -> None:
        """Bring the queues into line with an adapter's state, after any change to it."""
        if adapter.error:
            return
        if adapter in self._pins and adapter.pages:
            self._grant_pin(adapter)
        in_demand = adapter.num_requests or adapter in self._pins or adapter in self._reading
        if in_demand and not adapter.pages:
            self._wanted[adapter] = None
        else:
            self._wanted.pop(adapter, None)

        idle = adapter.resident and not adapter.num_running and adapter not in self._pins
        if idle and adapter not in self._idle:
            self._idle[adapter] = None
            self._pool.park(adapter, adapter.pages, self._evicted)
        elif not idle and adapter in self._idle:
            del self._idle[adapter]
            self._pool.unpark(adapter)

        if in_demand or adapter.uploading:
            return
        if adapter.forgotten and adapter.pages:
            self._pool.evict(adapter)  # which settles it again
            return
        if adapter.forgotten:
            self._drop_from_host(adapter)
            self._on_forgotten(adapter.ref.version)
        if not adapter.pages and not adapter.in_host:
            del self._adapters[adapter.ref.version]

    def _evicted(self, adapter: Adapter) -> None:
        del self._idle[adapter]
        self._free_slots.append(adapter.slot)
        self.num_pages -= len(adapter.pages)
        adapter.slot, adapter.pages = 0, []
        self._counters.adapter_evictions += 1
        self._settle(adapter)

    def _trim_host_cache(self) -> None:
        """An adapter on its way to the pool stays, even one that is larger than the cache."""
        if self.host_bytes <= self._host_capacity_bytes:
            return
        for adapter in list(self._host):
            if adapter not in self._wanted and not adapter.uploading:
                self._drop_from_host(adapter)
                self._settle(adapter)
                if self.host_bytes <= self._host_capacity_bytes:
                    return

    def _drop_from_host(self, adapter: Adapter) -> None:
        if adapter.in_host:
            adapter.in_host = False
            self.host_bytes -= self._host.pop(adapter)
            self._loader.drop(adapter.ref.version)
