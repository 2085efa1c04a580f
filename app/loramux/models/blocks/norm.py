"""RMSNorm, fused with the addition to the residual stream that comes before it."""

from torch import Tensor

from loramux.models.batch import AdapterBatch
from loramux.models.blocks.parts import Parts
from loramux.models.spec import Site
from loramux_kernels.operands import Activations, Product


class Norm:
    """An adapter may replace its weight."""

    def __init__(self, parts: Parts, site: Site, with_fp8: bool = False) -> None:
        """`with_fp8` if the product that reads its result takes FP8 activations."""
        self._kernels, self._spec, self._with_fp8 = parts.kernels, parts.layout.spec, with_fp8
        self._weight = parts.place(parts.checkpoint.read(site))
        self._entry = parts.layout.norm_entries[site]

    def weight(self, adapters: AdapterBatch | None) -> Tensor:
        """[width], or [rows, width] when the rows may differ."""
        if adapters is None or not adapters.has_vectors:
            return self._weight
        paged, slots = adapters.paged, adapters.slots
        return self._kernels.adapter_rows(self._weight, paged, slots, self._entry, None)

    def __call__(
        self, residual: Tensor, branch: Product | None, adapters: AdapterBatch | None
    ) -> Activations:
        """Add `branch` to `residual` in place, and return the normalised sum."""
        scale, eps, weight = self._spec.residual_scale, self._spec.norm_eps, self.weight(adapters)
        return self._kernels.add_rms_norm(residual, branch, scale, weight, eps, self._with_fp8)
