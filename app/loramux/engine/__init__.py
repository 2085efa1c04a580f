"""One replica of the model. Start at `Engine.step` in `engine.py`.

`scheduling/` plans each step, `distributed/` sends the plan to every shard, and `worker/` runs it.
"""
