"""What a shard's blocks are built from."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from loramux.models.checkpoint import ALL, Checkpoint
from loramux.models.formats.assembly import assemble
from loramux.models.formats.weight import Weight
from loramux.models.layout import Projection, ShardLayout
from loramux.models.rope import RopeSpec, rope_table
from loramux.models.spec import Site
from loramux_kernels.interface import Kernels


@dataclass(frozen=True)
class Parts:
    checkpoint: Checkpoint
    layout: ShardLayout
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    num_positions: int
    side_stream: torch.cuda.Stream | None
    """Runs the LoRA kernels beside the base product, and prefill attention beside decode's."""
    weights: dict[int, Weight] = field(default_factory=dict)
    """Those that `load_weight` has loaded, by their projection's `entry`."""
    _rope_tables: dict[RopeSpec, Tensor] = field(default_factory=dict)

    def place(self, tensor: Tensor) -> Tensor:
        """Copy a tensor out of the checkpoint, whose file may be mapped and may change."""
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def constant(self, site: Site, rows: slice = ALL) -> Tensor:
        """One of a block's `constants`, in float32."""
        return self.checkpoint.read(site, rows=rows).to(self.device, torch.float32, copy=True)

    def rope_table(self, rope: RopeSpec) -> Tensor:
        """Layers that rotate alike share one."""
        if rope not in self._rope_tables:
            self._rope_tables[rope] = rope_table(rope, self.num_positions).to(self.device)
        return self._rope_tables[rope]

    def load_weight(self, projection: Projection) -> Weight:
        """This shard's part of a projection, in whatever format the checkpoint has it."""
        read = self.checkpoint.read_stored
        weight = assemble(projection, read, self.kernels, self.device, self.dtype)
        self.weights[projection.entry] = weight
        return weight
