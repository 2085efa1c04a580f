"""Seeded workloads, and the load generator behind `loramux bench`."""
