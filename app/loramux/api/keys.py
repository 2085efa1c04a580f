"""Who is calling: API keys, and what a server without any still refuses."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from loramux.api.key_lists import read_keys
from loramux.config import DEFAULT_TENANT, Settings
from loramux.errors import AuthenticationError, ForbiddenError, SettingsError


class Keys:
    """Holds digests only, so no key can reach a log or a traceback from here."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tenants: dict[bytes, str] = {}
        for name, tenant in settings.tenants.items():
            digests = [_digest(key) for key in read_keys(name, tenant)]
            if not digests:
                raise SettingsError(f"The tenant {name!r} has no key", "tenants")
            for digest in digests:
                if (other := self._tenants.setdefault(digest, name)) != name:
                    raise SettingsError(f"The tenants {other!r} and {name!r} share a key")

    def identify(self, headers: Mapping[str, str]) -> str:
        """The tenant behind a request's headers."""
        if not self._tenants:
            self._refuse_other_sites(headers)
            return DEFAULT_TENANT
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError("Send an API key, as `Authorization: Bearer KEY`")
        offered = _digest(key)
        matches = [
            name for each, name in self._tenants.items() if hmac.compare_digest(each, offered)
        ]
        if not matches:
            raise AuthenticationError("That API key is not known")
        return matches[0]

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


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode()).digest()
