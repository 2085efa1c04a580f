"""Starts the shards of two replicas on a Ray that is told of GPUs, and prints what each sees."""

import asyncio
import json
import os

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from loramux.config import Settings
from loramux_serve.placement import plan_placement
from loramux_serve.replica import start_shards


@ray.remote(num_cpus=0)
class Replica:
    async def start(self, settings, placement, name):
        def look(shard):
            return ray.get_gpu_ids()[0], os.environ["CUDA_VISIBLE_DEVICES"], shard._device

        self.shards = await start_shards(settings, placement, name)
        return await asyncio.gather(*(shard.__ray_call__.remote(look) for shard in self.shards))


ray.init(num_cpus=1, num_gpus=4, include_dashboard=False)
settings = Settings.parse({"tensor_parallel": 2, "replicas": 2})
placement, replicas = plan_placement(settings), {}
for name in ("first", "second"):
    group = PlacementGroupSchedulingStrategy(ray.util.placement_group(placement.bundles), 0)
    replicas[name] = Replica.options(scheduling_strategy=group).remote()
seen = ray.get([each.start.remote(settings, placement, name) for name, each in replicas.items()])
print("seen:", json.dumps(seen))
