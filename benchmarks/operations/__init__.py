"""What it takes to run a server for a year. None of these needs a GPU.

python -m benchmarks.operations.scale      1,000 tenants, 10,000 names and a year of usage
python -m benchmarks.operations.live       revoking a key, and a 90/10 split
python -m benchmarks.operations.kills      usage under kill -9
python -m benchmarks.operations.batch      100,000 lines, killed twice
python -m benchmarks.operations.records    what usage and the request log take from workload W

Each writes benchmarks/results/operations_<name>.json, or the file that it is given.
"""
