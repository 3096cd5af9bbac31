"""Where a request comes from: which web page sent it, and whether it was made on the server's own machine."""

import ipaddress
from fnmatch import fnmatchcase
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from voxpool.server.settings import Settings

_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")  # Nobody can register a name under these.
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip")


def check_origin(headers: Headers, settings: Settings) -> None:
    """Refuse a request from another site's page, unless `allow_origins` has exactly its Origin, or `*`.

    The request must have an Origin. CORS alone would let such a page open a WebSocket or post a form.
    """
    origin = headers["origin"]
    if origin in settings.allow_origins or "*" in settings.allow_origins:
        return
    if not _is_same_origin(origin, headers):
        raise HTTPException(403, "Pages from this origin may not call the server (allow_origins).")


def check_host(headers: Headers, settings: Settings) -> None:
    """Refuse any request whose Host is a public domain name that matches no pattern in `allow_hosts`.

    The name's owner can point it at this server, and a page there is then of the same origin as the server. Call this
    only for a page's request, where no key would keep it out.
    """
    name, _ = _name_and_port(headers.get("host", ""))
    if "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _parse_address(name) is not None:
        return
    if not any(fnmatchcase(name, _name_and_port(allowed)[0]) for allowed in settings.allow_hosts):
        message = "Pages may not call a server without a key at this name. Set a key, or list it in --allow-hosts."
        raise HTTPException(403, message)


def is_local(server: tuple[str, int | None] | None, headers: Headers, http_version: str) -> bool:
    """True if a request arrived over TCP at a loopback address, with no sign of a proxy. A Unix socket is one."""
    if server is None or server[1] is None:  # It is a Unix socket, which only a proxy would call.
        return False
    if http_version == "1.0":  # nginx passes requests on like this unless told otherwise, and adds no header.
        return False
    return is_loopback(server[0]) and not any(name.startswith(_PROXY_HEADERS) for name in headers)


@lru_cache(maxsize=64)
def is_loopback(address: str) -> bool:
    """True for a loopback address, and for what is no IP address at all, such as the path of a Unix socket."""
    parsed = _parse_address(address.removeprefix("::ffff:"))
    return parsed is None or parsed.is_loopback


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """True if the browser says that the page came from the address that it calls, or else if Origin matches Host."""
    if headers.get("sec-fetch-site") == "same-origin":
        return True
    host_name, host_port = _name_and_port(headers.get("host", ""))
    origin_name, origin_port = _name_and_port(origin.partition("://")[2])
    if not host_name or host_name != origin_name:
        return False
    # nginx's usual `Host $host` drops the port. Then the names must do, unless the browser has said that they do not.
    return host_port == origin_port or (host_port is None and "sec-fetch-site" not in headers)


def _name_and_port(host: str) -> tuple[str, int | None]:
    """Split a Host header into its name, in small letters with no final dot, and its port. A bad one is all name."""
    try:
        parts = urlsplit(f"//{host}")
        return (parts.hostname or "").rstrip("."), parts.port
    except ValueError:
        return host, None


def _parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the IP address that a text spells, or None if it is a name."""
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
