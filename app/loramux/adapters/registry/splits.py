"""How a split divides its users.

Each user hashes to one of a million buckets, and each side owns a share of them. The manifest
keeps who owns which, so when the weights change, only the sides that shrink give buckets up, and
only as many as they must. No hash of the weights alone does that for three sides or more.
"""

import random
from collections.abc import Sequence
from fractions import Fraction

import xxhash

from loramux.adapters.store.manifest import Side, Split

NUM_BUCKETS = 1_000_000

_Ranges = list[tuple[int, int]]


def hash_user(user: str | None) -> int | None:
    """All that the router learns of a request's `user`."""
    return xxhash.xxh3_64_intdigest(user.encode(errors="surrogatepass")) if user else None


def choose_side(name: str, split: Split, user_hash: int | None) -> Side:
    """A request without a user goes to a side at random."""
    if user_hash is None:
        bucket = random.randrange(NUM_BUCKETS)
    else:  # with the name, or the same users would be in every canary
        bucket = xxhash.xxh3_64_intdigest(f"{user_hash} {name}".encode()) % NUM_BUCKETS
    return next(side for side in split if any(start <= bucket < end for start, end in side.buckets))


def share_out(sides: Sequence[Side], earlier: Split) -> Split:
    """Give `sides` their buckets. Each keeps as many as it may of those that it had `earlier`.

    A side gives up first what it gained last, so a change that is undone moves the same users back.
    """
    had = {side.identity: list(side.buckets) for side in earlier}
    owned = [had.pop(side.identity, []) for side in sides]
    free = [each for ranges in had.values() for each in ranges] if earlier else [(0, NUM_BUCKETS)]
    shares = _count_shares([side.weight for side in sides])
    for ranges, share in zip(owned, shares, strict=True):
        _move(ranges, free, _count(ranges) - share)
    for ranges, share in zip(owned, shares, strict=True):
        _move(free, ranges, share - _count(ranges))
    return tuple(
        side.model_copy(update={"buckets": tuple(ranges)})
        for side, ranges in zip(sides, owned, strict=True)
    )


def _count_shares(weights: Sequence[float]) -> list[int]:
    """Whole numbers of buckets that add up. Those with the largest remainders are rounded up."""
    total = sum(map(Fraction, weights))
    exact = [NUM_BUCKETS * Fraction(weight) / total for weight in weights]
    shares = [int(each) for each in exact]
    by_remainder = sorted(range(len(exact)), key=lambda index: shares[index] - exact[index])
    for index in by_remainder[: NUM_BUCKETS - sum(shares)]:
        shares[index] += 1
    return shares


def _count(ranges: _Ranges) -> int:
    return sum(end - start for start, end in ranges)


def _move(source: _Ranges, target: _Ranges, count: int) -> None:
    """Move the last `count` buckets of `source`, in their order, to the end of `target`."""
    taken: _Ranges = []
    while count > 0:
        start, end = source.pop()
        cut = max(start, end - count)
        if start < cut:
            source.append((start, cut))
        taken.append((cut, end))
        count -= end - cut
    for start, end in reversed(taken):
        if target and target[-1][1] == start:
            start, _ = target.pop()
        target.append((start, end))
