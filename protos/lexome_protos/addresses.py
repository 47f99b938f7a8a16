"""Detection of network addresses that are local to this machine, without resolving any host name."""

import ipaddress
import re

_UNIX_SCHEMES = ("unix:", "unix-abstract:")
_TARGET_SCHEME = re.compile(r"^(?:dns:///|dns:|ipv4:|ipv6:)(?!\d+$)")


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address without brackets."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_local_target(target: str) -> bool:
    """Return whether every address of the gRPC `target`, such as HOST:PORT or unix:PATH, is on this machine."""
    if target.startswith(_UNIX_SCHEMES):
        return True
    hosts = [re.sub(r":\d+$", "", address).strip("[]") for address in _TARGET_SCHEME.sub("", target).split(",")]
    # A connection to the wildcard address, which a server prints if it listens there, goes to loopback.
    return all(is_loopback_host(host) or host in ("0.0.0.0", "::") for host in hosts)
