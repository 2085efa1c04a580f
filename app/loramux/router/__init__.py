"""The router: queues, quotas, adapter affinity and the state of the fleet, in plain Python.

`sessions.py` follows each request. The adapter registry resolves its name, `admission.py` lets it
in, `fair_queue.py` orders it, and `policy.py` picks one of the replicas in `fleet.py`.
"""
