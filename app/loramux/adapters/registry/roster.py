"""The tenants as they are now: those of the settings, and those made through the API.

The router's roster is the true one. Each ingress keeps a copy, for which it polls.
"""

import uuid
from typing import NamedTuple

from loramux.actor import Actor
from loramux.adapters.store.tenant_files import StoredTenant
from loramux.config import DEFAULT_TENANT, Settings, TenantTerms

_NO_LIMITS = TenantTerms.model_validate({})


class Edition(NamedTuple):
    """The stored tenants at one moment."""

    id: str
    stored: dict[str, StoredTenant]

    @classmethod
    def of(cls, stored: dict[str, StoredTenant]) -> "Edition":
        return cls(uuid.uuid4().hex, stored)


class Roster:
    """Any thread may read it: `adopt` replaces each attribute whole."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.adopt(Edition("", {}))

    def adopt(self, edition: Edition) -> None:
        """Where both have a tenant, the settings decide its terms."""
        stored = edition.stored.values()
        made = {each.name: each.terms for each in stored if each.terms}
        self.tenants: dict[str, TenantTerms] = {**made, **self._settings.tenants}
        self.actors: dict[str, Actor] = {
            key.sha256: Actor(each.name, key.id)
            for each in stored
            if each.name in self.tenants
            for key in each.keys
        }
        """By the digest of a stored key."""
        self.edition = edition

    def knows(self, tenant: str) -> bool:
        return tenant == DEFAULT_TENANT or tenant in self.tenants

    def terms(self, tenant: str) -> TenantTerms:
        return self.tenants.get(tenant, _NO_LIMITS)

    def is_admin(self, tenant: str) -> bool:
        """Callers without a key, on an open server or through a Ray handle, are admins too."""
        return tenant == DEFAULT_TENANT or self.terms(tenant).admin
