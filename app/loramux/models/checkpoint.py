"""A base model's weights, read by site and by slice, so that a shard holds only its own part."""

import math
import zlib
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from loramux.errors import ModelError, SettingsError
from loramux.models.description import ModelDescription
from loramux.models.formats import rounding
from loramux.models.formats.quantized import WHOLE_ROW, Quantized
from loramux.models.formats.rounding import Rounding
from loramux.models.spec import EMBEDDING, HEAD, ModelSpec, Rows, Site
from loramux.models.stored import StoredTensor, list_tensors
from loramux.models.weight_index import Index, Part, index_weights

ALL = slice(None)
_CPU = torch.device("cpu")


class Checkpoint(ABC):
    """The weights of one base model."""

    spec: ModelSpec
    description: ModelDescription | None = None
    """None if the weights are not those of any files."""

    @abstractmethod
    def read_stored(self, site: Site, rows: slice, columns: slice) -> Tensor | Quantized:
        """Part of a matrix in its own format. A tensor is on whichever device comes cheapest."""

    @abstractmethod
    def read_vector(self, site: Site, part: Part) -> Tensor:
        """A norm's weight, a bias, or any other weight that is not a matrix."""

    @property
    def is_quantized(self) -> bool:
        """Whether any matrix is. Finding out reads no weight."""
        return False

    def group_size(self, site: Site) -> int:
        """How many consecutive inputs share a scale. Finding out reads no weight."""
        return WHOLE_ROW

    def read(
        self, site: Site, part: Part = "weight", rows: slice = ALL, columns: slice = ALL
    ) -> Tensor:
        """Part of any weight or bias as floats, whatever its format."""
        if part == "bias" or len(self.spec.shape(site) or ()) != 2:
            return self.read_vector(site, part)[rows]
        stored = self.read_stored(site, rows, columns)
        return stored if isinstance(stored, Tensor) else stored.dequantize()


def open_checkpoint(
    description: ModelDescription,
    random_weights: bool = False,
    device: torch.device = _CPU,
    quantization: str = "auto",
) -> Checkpoint:
    """Open a model's weights, to be unpacked on `device`. Nothing is downloaded until needed."""
    checkpoint: Checkpoint
    if random_weights:
        checkpoint = RandomCheckpoint(description.spec, device)
    else:
        checkpoint = FileCheckpoint(description, device)
    reader = description.reader
    if reader and random_weights:
        only_experts = reader.name == "mxfp4"
        checkpoint = RoundedCheckpoint(
            checkpoint, reader.imitate, device, only_experts=only_experts
        )
    if quantization == "auto":
        return checkpoint
    # The tensors decide: merging a QLoRA adapter leaves 16 bits under the quantised base's config.
    if reader and checkpoint.is_quantized:
        if quantization == reader.name:
            return checkpoint
        raise SettingsError(
            f"quantization={quantization} is for 16-bit checkpoints, and this one is already "
            f"quantised ({reader.name}). Leave the setting out",
            "quantization",
        )
    if quantization == "nf4":
        return RoundedCheckpoint(checkpoint, rounding.to_nf4, device, rounding.NF4_BLOCK)
    return RoundedCheckpoint(checkpoint, rounding.to_fp8, device)


class FileCheckpoint(Checkpoint):
    description: ModelDescription

    def __init__(self, description: ModelDescription, device: torch.device) -> None:
        self.spec = description.spec
        self.description, self._device = description, device

    def __reduce__(self) -> tuple[type, tuple[ModelDescription, torch.device]]:
        """Another process opens the files for itself."""
        return FileCheckpoint, (self.description, self._device)

    def read_stored(self, site: Site, rows: slice, columns: slice) -> Tensor | Quantized:
        source, own_rows = self._index[site, "weight"]
        picked = _pick(own_rows, rows)
        if not isinstance(source, StoredTensor):
            matrix = source.read(self._device)
            if not matrix.has_finite_scales():
                raise ModelError(f"A scale of {site} is NaN or infinite. Quantise the model again")
            return matrix.cut(picked, columns)
        if isinstance(picked, slice):
            return source.read_part(picked, columns)
        return source.read_part(ALL, columns)[picked]

    def read_vector(self, site: Site, part: Part) -> Tensor:
        source, own_rows = self._index[site, part]
        assert isinstance(source, StoredTensor)
        return source.read_part(ALL)[own_rows]

    @property
    def is_quantized(self) -> bool:
        return not all(isinstance(each.source, StoredTensor) for each in self._index.values())

    def group_size(self, site: Site) -> int:
        source = self._index[site, "weight"].source
        return WHOLE_ROW if isinstance(source, StoredTensor) else source.group_size

    @cached_property
    def _index(self) -> Index:
        tensors = list_tensors(self.description.fetch_weights())
        return index_weights(tensors, self.spec, self.description.reader)


def _pick(own_rows: Rows, rows: slice) -> Rows:
    """From a site's `rows` to those of the tensor that holds the site in its `own_rows`."""
    if isinstance(own_rows, Tensor):
        return own_rows[rows]
    picked = range(own_rows.start, own_rows.stop)[rows]
    return slice(picked.start, picked.stop)


class RandomCheckpoint(Checkpoint):
    """Weights drawn on `device`, the same for every shard, scaled to keep activations near 1."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec = spec
        self._device = device

    def read_stored(self, site: Site, rows: slice, columns: slice) -> Tensor:
        site = EMBEDDING if site == HEAD and self.spec.tied_head else site
        shape = self.spec.shape(site)
        assert shape is not None
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(str(site).encode()))
        deviation = 1.0 if site == EMBEDDING and not self.spec.tied_head else shape[1] ** -0.5
        weight = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return weight.normal_(0.0, deviation, generator=generator)[rows, columns]

    def read_vector(self, site: Site, part: Part) -> Tensor:
        shape = self.spec.shape(site)
        assert shape is not None
        if part == "bias":
            return torch.zeros(shape[0], device=self._device)
        return torch.ones(shape, device=self._device)


class RoundedCheckpoint(Checkpoint):
    """A 16-bit checkpoint whose layers are quantised as they are read, one matrix at a time.

    Each matrix is rounded whole, so the model is the same for any number of shards. The embedding,
    the head and routers stay as they are.
    """

    def __init__(
        self,
        original: Checkpoint,
        round_matrix: Rounding,
        device: torch.device,
        block_size: int = 0,
        only_experts: bool = False,
    ) -> None:
        self.spec = original.spec
        self._original, self._round = original, round_matrix
        self._device, self._block_size, self._only_experts = device, block_size, only_experts

    def read_stored(self, site: Site, rows: slice, columns: slice) -> Tensor | Quantized:
        if not self._is_rounded(site):
            return self._original.read_stored(site, rows, columns)
        return self._round(self._original.read(site).to(self._device)).cut(rows, columns)

    def read_vector(self, site: Site, part: Part) -> Tensor:
        return self._original.read_vector(site, part)

    @property
    def is_quantized(self) -> bool:
        return True

    def group_size(self, site: Site) -> int:
        if self._block_size and self._is_rounded(site):
            return math.gcd(self._block_size, (self.spec.shape(site) or [0])[-1])
        return WHOLE_ROW

    def _is_rounded(self, site: Site) -> bool:
        linear = self.spec.linear(site)
        if linear is None or linear.is_router:
            return False
        return linear.num_experts > 0 or not self._only_experts
