"""Who is calling: API keys, and what a server without any still refuses."""

import asyncio
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from loramux.actor import Actor
from loramux.api.config_keys import ConfigKeys, digest_key
from loramux.config import Settings
from loramux.errors import AuthenticationError, ForbiddenError
from loramux.gateway.roster_copy import RosterCopy

KEY_FILE_POLL_S = 0.4


class Keys:
    """Keys are looked up by their digests, so the time that takes tells nothing of any key."""

    def __init__(self, settings: Settings, roster: RosterCopy) -> None:
        self._settings, self._roster = settings, roster
        self._configured = ConfigKeys(settings)

    async def identify(self, headers: Mapping[str, str]) -> Actor:
        if not self._settings.tenants:
            self._refuse_other_sites(headers)
            return Actor()
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if not scheme and "x-api-key" in headers:  # as Anthropic's clients send it
            key = headers["x-api-key"]
        elif scheme.lower() != "bearer":
            raise AuthenticationError("Send an API key, as `Authorization: Bearer KEY`")
        digest = digest_key(key)
        if tenant := self._configured.tenants.get(digest):
            return Actor(tenant)
        if digest not in self._roster.actors:  # it may have been made at another ingress just now
            await self._roster.catch_up()
        if actor := self._roster.actors.get(digest):
            return actor
        raise AuthenticationError("That API key is not known")

    async def watch_files(self) -> None:
        while any(tenant.keys_file for tenant in self._settings.tenants.values()):
            await asyncio.sleep(KEY_FILE_POLL_S)
            await asyncio.to_thread(self._configured.reread_changed)

    def _refuse_other_sites(self, headers: Mapping[str, str]) -> None:
        """Any web page can make its visitor's browser call a server on the visitor's machine."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        host = headers.get("host", "")
        same_origin = origin is None or origin.partition("://")[2] == host
        if not same_origin or site not in (None, "same-origin", "none"):
            raise ForbiddenError("A server without API keys refuses requests from other sites")
        # A page can also point its own host name at this machine. It then passes for the same
        # origin, and its GETs carry neither header above, so they look like any other client's.
        if not self._settings.allow_open_access and _could_be_rebound(host):
            raise ForbiddenError(
                f"A server without API keys answers at localhost or an IP address, not at "
                f"{host[:100]!r}. Configure tenants, or set allow_open_access"
            )


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _could_be_rebound(host_and_port: str) -> bool:
    """Whether this is a name whose address somebody's DNS decides."""
    try:
        if (host := urlsplit(f"//{host_and_port}").hostname) not in (None, "localhost"):
            ipaddress.ip_address(host)
    except ValueError:
        return True
    return False
