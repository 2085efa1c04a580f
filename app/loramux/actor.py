"""Who asks for something to be shown or changed."""

from typing import NamedTuple

from loramux.config import DEFAULT_TENANT


class Actor(NamedTuple):
    """As it stands, it is a caller without a key: on an open server, or through a Ray handle."""

    tenant: str = DEFAULT_TENANT
    key_id: str | None = None
    """Which of its keys it sent, for the audit log. None for one from the settings."""
    on_behalf_of: str | None = None
    """The tenant on whose adapters an admin works."""

    @property
    def acting_as(self) -> str:
        return self.tenant if self.on_behalf_of is None else self.on_behalf_of
