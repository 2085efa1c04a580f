"""How a request finds a replica and how its tokens come back, in plain Python and asyncio.

    ingress                         router                      shard 0 of a replica
    RouterClient --- leases, seats --> Router <-- reports --- Reporter
    EngineClient --------- requests, aborts, polls ----------> EngineHost -> Engine

The router decides and counts. Prompts and tokens go straight between an ingress and an engine.

Inside the router, `sessions.py` follows each request: `registry.py` resolves its name,
`admission.py` lets it in, `fair_queue.py` orders it, and `policy.py` picks a replica of `fleet.py`.
"""
