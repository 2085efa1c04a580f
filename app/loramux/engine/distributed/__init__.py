"""Tensor parallelism: how the shards of one engine meet, and follow the orders of shard 0."""
