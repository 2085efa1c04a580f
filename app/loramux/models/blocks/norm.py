"""An RMSNorm's weight. The kernels fuse its maths with their own."""

from loramux.models.batch import AdapterBatch
from loramux.models.blocks.parts import Parts
from loramux.models.spec import Site
from loramux_kernels.operands import RmsNorm


class Norm:
    """An adapter may replace its weight."""

    def __init__(
        self, parts: Parts, site: Site, eps: float | None = None, offset: float | None = None
    ) -> None:
        """`eps` and `offset` are the model's unless given."""
        spec, self._kernels = parts.layout.spec, parts.kernels
        self._base = RmsNorm(
            parts.place(parts.checkpoint.read(site)),
            spec.norm_eps if eps is None else eps,
            spec.norm_offset if offset is None else offset,
        )
        self._entry = parts.layout.norm_entries[site]

    def for_rows(self, adapters: AdapterBatch | None) -> RmsNorm:
        if adapters is None or not adapters.has_vectors:
            return self._base
        paged, slots = adapters.paged, adapters.slots
        weights = self._kernels.adapter_rows(self._base.weight, paged, slots, self._entry, None)
        return self._base._replace(weight=weights)
