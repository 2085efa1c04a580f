"""Tenants and keys that were made through the API: one file for each tenant, under `tenants/`."""

import hashlib
import logging

from pydantic import BaseModel

from loramux.adapters.checksums import Record
from loramux.adapters.storage import Storage
from loramux.config import TenantTerms

_log = logging.getLogger(__name__)


class StoredKey(BaseModel, frozen=True, extra="forbid"):
    id: str
    sha256: str
    """A key is 256 random bits, so a slow or salted hash would add nothing."""
    label: str = ""
    created_at: float


class StoredTenant(Record):
    name: str
    terms: TenantTerms | None = None
    """None for a tenant of the settings, which has only keys here."""
    keys: tuple[StoredKey, ...] = ()


class TenantFiles:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.folder = f"{storage.root}/tenants"

    def read_all(self) -> list[StoredTenant]:
        """A damaged file is left out, so its keys let nobody in."""
        paths = [f"tenants/{file}" for file in self._storage.file_names("tenants")]
        paths = [path for path in paths if path.endswith(".json")]
        tenants = []
        for path, content in zip(paths, self._storage.read(paths), strict=True):
            tenant = StoredTenant.from_bytes(content)
            if tenant and _path(tenant.name) == path:
                tenants.append(tenant)
            else:
                _log.error(
                    "%s/%s is damaged, so its tenant is locked out. Restore the file, or create "
                    "the tenant and its keys again; its adapters and usage are unharmed",
                    self._storage.root,
                    path,
                )
        return tenants

    def write(self, tenant: StoredTenant) -> None:
        self._storage.write(_path(tenant.name), tenant.to_bytes())

    def delete(self, name: str) -> None:
        self._storage.delete(_path(name))


def _path(name: str) -> str:
    return f"tenants/{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"
