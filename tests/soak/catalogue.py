"""The names and the tenants with which a soak begins.

A private name is written `tenant/name` here. Both tenants use the same names for different weights.
"""

import itertools
from typing import NamedTuple

from tests.soak.adapters import write_files
from tests.soak.ledger import ABSENT

NUM_NAMES = 400
ADMIN, ADMIN_KEY, TENANTS = "admin", "admin-key", ("acme", "zeta")
STEADY_SPLIT, MOVING_SPLIT = "steady-split", "moving-split"
QUOTAS = {"tokens_per_minute": 10**9, "max_concurrent_requests": 100}
"""Never reached, unless what a request holds of them leaks."""


class Key(NamedTuple):
    id: str
    secret: str


class Catalogue:
    def __init__(self, folder, ledger):
        self.originals = {}
        """Each name's version after a removal. Most have a folder, to which they fall back."""
        self.classifiers, self.keys = set(), {ADMIN: Key("", ADMIN_KEY)}
        self.doomed_keys = set()
        """Those whose revocation has been asked for."""
        self._ledger = ledger
        for number in range(NUM_NAMES):
            name, version = f"adapter-{number}", ABSENT
            if number % 20 == 3:
                self.classifiers.add(name)
            if number % 40 in (6, 7):
                name = f"{TENANTS[number % 2]}/adapter-{number - number % 2}"
            elif number % 10 != 9:
                files, version = self.make_adapter(name, number)
                write_files(files, folder / name)
            self.originals[name] = version
            ledger.expect(name, {version})
        self.sides = ["base", "adapter-2", f"adapter-4@{self.originals['adapter-4']}"]
        self._names = list(self.originals)
        self._popularity = list(itertools.accumulate(n**-0.8 for n in range(1, NUM_NAMES + 1)))

    def register(self, http):
        """What cannot come from a folder."""
        for tenant in TENANTS:
            http.put(f"/v1/tenants/{tenant}", json=QUOTAS).raise_for_status()
            made = http.post(f"/v1/tenants/{tenant}/keys").raise_for_status().json()
            self.keys[tenant] = Key(made["id"], made["key"])
        for number, name in enumerate(self._names):
            if "/" in name:
                files, version = self.make_adapter(name, number)
                form = {
                    "data": {"name": spell(name)},
                    "files": [("files", e) for e in files.items()],
                }
                http.post(f"/v1/adapters{owner_query(name)}", **form).raise_for_status()
                self._ledger.expect(name, {version})
        for name in (STEADY_SPLIT, MOVING_SPLIT):
            split = [{"adapter": side} for side in self.sides]
            http.post("/v1/adapters", json={"name": name, "split": split}).raise_for_status()
            self._ledger.expect(name, self.sides)

    def make_adapter(self, name, number):
        return self._ledger.make_adapter(-1 - number if name in self.classifiers else number)

    def pick_name(self, rng):
        return rng.choices(self._names, cum_weights=self._popularity)[0]


def spell(name):
    return name.rpartition("/")[2]


def find_owner(name):
    """None for a shared name."""
    return name.rpartition("/")[0] or None


def owner_query(name):
    return f"?tenant={find_owner(name)}" if find_owner(name) else ""
