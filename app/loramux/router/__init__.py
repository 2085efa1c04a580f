"""The router: the one process that decides which request runs next, and on which replica.

It is plain Python, and sees no prompt or token. An ingress (a process that answers HTTP) asks it
for a lease, which fixes an adapter's version, and then hands in a ticket for each sequence and
waits for a grant, which names a replica. `transport/messages.py` defines those.

    router.py       the methods that other processes call
    sessions.py     what each ingress holds and waits for; start here to follow a request
    admission.py    quotas and deadlines: whether a request is let in
    fair_queue.py   the order in which waiting sequences go
    policy.py       the replica that each goes to
    fleet.py        the replicas' last reports
    tenants.py      changes to tenants and keys
    upkeep.py       folds usage into days, and deletes old logs
    listing.py, metrics.py    what operators see
"""
