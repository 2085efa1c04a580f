"""What each replica reserves from Ray, and which device a shard then uses."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ray

from loramux.config import Settings
from loramux.errors import SettingsError

# Ray refuses an empty bundle. A whole CPU for each would keep the demo off a two-core machine.
_NOMINAL_CPUS = 0.05
_MAX_THREADS_BESIDE_A_GPU = 4


class Gpu(NamedTuple):
    node_id: str
    id: str
    """As `CUDA_VISIBLE_DEVICES` names it on that node: an index or a UUID."""


@dataclass(frozen=True)
class Placement:
    num_shards: int
    gpus_per_shard: int
    device: str
    """Where no GPU is reserved, the device that every shard uses."""

    @property
    def bundles(self) -> list[dict[str, float]]:
        """The replica's own process takes the first, and shard i the one after i."""
        shard = {"CPU": _NOMINAL_CPUS} | (
            {"GPU": self.gpus_per_shard} if self.gpus_per_shard else {}
        )
        return [{"CPU": _NOMINAL_CPUS}, *(dict(shard) for _ in range(self.num_shards))]

    def claim_device(self, replica_gpus: Sequence[Gpu | None]) -> str:
        """Called in a shard's process before CUDA starts, with every shard's `assigned_gpu()`.

        Ray hides all GPUs from a process but its own, and NCCL can check peer-to-peer access only
        between GPUs that it sees. So, as Ray Train does for its workers, each shard is shown all
        that its replica has on its node. This has not been tried on several real GPUs.
        """
        if not self.gpus_per_shard:
            return self.device
        own = assigned_gpu()
        assert own is not None
        visible = [gpu.id for gpu in replica_gpus if gpu and gpu.node_id == own.node_id]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
        return f"cuda:{visible.index(own.id)}"


def assigned_gpu() -> Gpu | None:
    """The GPU that Ray has reserved for this process, if any."""
    node_id = ray.get_runtime_context().get_node_id()
    return next((Gpu(node_id, str(gpu_id)) for gpu_id in ray.get_gpu_ids()), None)


def plan_placement(settings: Settings, cluster_may_grow: bool = True) -> Placement:
    """`auto` and `cuda` give each shard a GPU of its own. `cuda:N` makes all share that one."""
    if settings.device not in ("auto", "cuda"):
        return Placement(settings.tensor_parallel, 0, settings.device)
    num_gpus, needed = _count_gpus(), settings.tensor_parallel * settings.replicas
    if settings.device == "auto" and num_gpus == 0:
        return Placement(settings.tensor_parallel, 0, "cpu")
    if num_gpus < needed and not (settings.device == "cuda" and cluster_may_grow):
        raise SettingsError(
            f"replicas ({settings.replicas}) times tensor_parallel ({settings.tensor_parallel}) "
            f"needs {needed} GPU(s), one for each shard, and Ray has {num_gpus}. Lower them; or "
            "set device to cpu; or to cuda:0 with pool_bytes, to share that one GPU; or, on a "
            "cluster that adds nodes, to cuda, to wait for more",
            "tensor_parallel",
        )
    return Placement(settings.tensor_parallel, 1, "cuda")


def count_threads(settings: Settings, device: str) -> int:
    """A shard's share of its node's cores. Ray alone would give it one."""
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    share = int(node["Resources"].get("CPU", 1)) // (settings.tensor_parallel * settings.replicas)
    return max(1, share if device == "cpu" else min(share, _MAX_THREADS_BESIDE_A_GPU))


def _count_gpus() -> int:
    if ray.is_initialized():
        return int(ray.cluster_resources().get("GPU", 0))
    import torch  # Ray is about to start on this machine

    return torch.cuda.device_count()
