"""How a request reaches a replica and how its tokens come back, in plain Python and asyncio.

    ingress                         router                      shard 0 of a replica
    RouterClient --- leases, grants --> Router <-- reports --- Reporter
    EngineClient --------- requests, aborts, polls ----------> EngineHost -> Engine

The router decides and counts. Prompts and tokens go straight between an ingress and an engine.
"""
