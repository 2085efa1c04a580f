"""Whether a quantised checkpoint can be divided among so many shards."""

from loramux.errors import ModelError, SettingsError
from loramux.models.blocks.specs import Split
from loramux.models.checkpoint import Checkpoint
from loramux.models.formats.quantized import kernel_group_size
from loramux.models.formats.readers.reader import WAY_OUT
from loramux.models.layout import shard_counts
from loramux_kernels.operands import MIN_GROUP_SIZE


def check_groups(checkpoint: Checkpoint, num_shards: int) -> None:
    """Refuse, before any weight loads, groups that are or would become too small for the kernels.

    A shard that starts inside a group repeats its scale for smaller groups, which is exact.
    """
    spec, divided = checkpoint.spec, {}
    for site in spec.sites():
        linear = spec.linear(site)
        if linear is None or (group_size := checkpoint.group_size(site)) >= linear.num_inputs:
            continue
        if kernel_group_size(group_size) < MIN_GROUP_SIZE:
            raise ModelError(
                f"{site} would have a group_size of {group_size} in its rows of "
                f"{linear.num_inputs} inputs, and that must be a multiple of {MIN_GROUP_SIZE}. "
                f"{WAY_OUT}"
            )
        if linear.split is Split.ROW:
            divided[linear.num_inputs, group_size] = site

    def splits_a_group(count: int) -> list[tuple[int, int]]:
        return [
            (num_inputs, group_size)
            for num_inputs, group_size in divided
            if count > 1 and kernel_group_size(group_size, -(-num_inputs // count)) < MIN_GROUP_SIZE
        ]

    for num_inputs, group_size in splits_a_group(num_shards):
        choices = [count for count in shard_counts(spec) if not splits_a_group(count)]
        raise SettingsError(
            f"tensor_parallel={num_shards} splits the {num_inputs} inputs of "
            f"{divided[num_inputs, group_size]} inside a quantisation group (group_size "
            f"{group_size}). These do not: {choices}",
            "tensor_parallel",
        )
