"""Works out a DoRA adapter's gains from the weights on this shard's device.

A gain divides by the norm of a row of W + s BA, for W as it is served, quantised or not. Reading W
from the checkpoint instead would cost every cold load the whole model. Where the shards divide a
row, each has one term of its squared norm.
"""

import dataclasses
import threading
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from loramux.adapters import dora
from loramux.adapters.packing import Magnitudes, PackedAdapter
from loramux.engine.worker.exchange import Exchange
from loramux.errors import AdapterError, LoramuxError
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.specs import Split
from loramux.models.layout import Projection, length
from loramux.models.spec import Site

SquaredNorms = dict[Site, Tensor]


class DoraGains:
    def __init__(self, parts: Parts) -> None:
        self._layout, self._weights, self._dtype = parts.layout, parts.weights, parts.dtype
        self._stream = torch.cuda.Stream(parts.device) if parts.device.type == "cuda" else None
        self._one_at_a_time = threading.Lock()  # bounds the float32 copies of W
        self.exchange = Exchange[SquaredNorms | LoramuxError](parts.layout.parallel.size)

    def complete(self, version: str, pack: Callable[[], PackedAdapter]) -> PackedAdapter:
        """Call `pack`, and fill in any gains. Every read comes here, as shards may wait."""
        try:
            packed = pack()
            squares = {each.site: self._measure(each) for each in packed.magnitudes}
        except Exception as error:
            cause = error if isinstance(error, LoramuxError) else AdapterError(repr(error))
            self.exchange.post(version, cause)
            raise
        divided = {site: own for site, own in squares.items() if self._is_divided(site)}
        reply = self.exchange.post(version, divided)
        if divided:
            squares |= _add_up(self.exchange.wait(reply))
        for site, magnitudes, _ in packed.magnitudes:
            gains = magnitudes.float() / squares[site].sqrt()
            if not gains.to(self._dtype).isfinite().all():
                raise AdapterError(f"{site} {dora.ZERO_ROW}. {dora.REMEDY}")
            projection, first_row = self._locate(site)
            stored = packed.view_vector(projection.gain_entry, self._dtype)
            stored[first_row : first_row + len(gains)] = gains - 1
        return dataclasses.replace(packed, magnitudes=())

    def _measure(self, magnitudes: Magnitudes) -> Tensor:
        projection, first_row = self._locate(magnitudes.site)
        weight = self._weights[projection.entry]

        def read_rows(start: int, stop: int) -> Tensor:
            return weight.read_rows(first_row + start, first_row + stop)

        with (
            self._one_at_a_time,
            torch.cuda.stream(self._stream) if self._stream else nullcontext(),
        ):
            return dora.squared_row_norms(read_rows, magnitudes.delta)

    def _locate(self, site: Site) -> tuple[Projection, int]:
        """The product that holds a site, and the site's first row there."""
        projection, index = self._layout.find_slice(site)
        return projection, sum(map(length, projection.outputs[:index]))

    def _is_divided(self, site: Site) -> bool:
        return self._layout.find_slice(site)[0].split is Split.ROW


def _add_up(terms: list[SquaredNorms | LoramuxError]) -> SquaredNorms:
    total: SquaredNorms = {}
    for own in terms:
        if isinstance(own, LoramuxError):
            raise own
        total = {site: total.get(site, 0) + squares for site, squares in own.items()}
    return total
