"""Which GPUs a shard is shown, on a real Ray whose GPUs are only numbers."""

import json
import re
import sys

import pytest

from tests.serve.cluster import ROOT, Cluster


@pytest.mark.slow
def test_each_shard_sees_its_own_replicas_gpus_and_uses_the_one_that_ray_gave_it():
    with Cluster() as cluster:
        cluster.env["CUDA_VISIBLE_DEVICES"] = "7,5,3,1"
        printed = cluster.run(sys.executable, ROOT / "tests/serve/on_fake_gpus.py")
    replicas = json.loads(re.search("seen: (.*)", printed)[1])
    assert sorted(str(own) for shards in replicas for own, _, _ in shards) == ["1", "3", "5", "7"]
    for shards in replicas:
        together = ",".join(str(own) for own, _, _ in shards)
        assert [each[1:] for each in shards] == [[together, "cuda:0"], [together, "cuda:1"]]
