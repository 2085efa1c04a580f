"""How a request reaches a replica and how its tokens come back, in plain Python and asyncio.

    ingress                         router                      shard 0 of a replica
    RouterClient --- leases, grants --> Router <-- reports --- Reporter
    EngineClient --------- requests, aborts, polls ----------> EngineHost -> Engine

An ingress is a process that answers HTTP. The router only decides where a sequence runs, and counts
its tokens: prompts and tokens go straight between an ingress and an engine. `messages.py` explains
leases and grants. Ray carries the calls, but nothing here knows that.
"""
