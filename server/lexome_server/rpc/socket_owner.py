"""Whether the client end of a loopback TCP connection belongs to the server's user, according to the kernel.

No answer is cached: gRPC identifies a connection only by its address, which another user can bind once it is closed.
"""

import ctypes
import os
import socket
import struct
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

import psutil

Endpoint = tuple[str, int]  # a numeric IP address and a port

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8
_REQUEST_HEADER = struct.Struct("=IHH8xBB2xI")  # nlmsghdr, then inet_diag_req_v2 up to its socket id
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # inet_diag_sockid
_RESPONSE = struct.Struct("=4xH10x4x4s56xII")  # message type, both ports, uid, inode
_MAX_RESPONSE_BYTES = 1024

_MAX_RECENT_PIDS = 32


class SocketOwnerLookup(Protocol):
    def is_own_socket(self, client: Endpoint, server: Endpoint) -> bool:
        """Return whether this process's user holds an open socket that is connected from `client` to `server`."""

    def close(self) -> None:
        """Release the lookup's resources."""


def create_socket_owner_lookup() -> SocketOwnerLookup:
    """Return the fastest lookup that works. Sandboxes and minimal Linux kernels may lack sock_diag for TCP."""
    if sys.platform == "linux":
        with suppress(OSError), socket.create_server(("127.0.0.1", 0)) as probe:
            lookup = NetlinkLookup()
            if lookup.is_own_socket(probe.getsockname(), ("0.0.0.0", 0)):
                return lookup
            lookup.close()
    return ProcessTableLookup()


class NetlinkLookup:
    """One hash table lookup in Linux's sock_diag. Its socket stays open, so that it works with no free descriptor."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
        self._socket.setblocking(False)  # the kernel queues its response before `write` returns
        # Unlike the socket's methods, PyDLL keeps the GIL. Reacquiring it can take a whole switch interval.
        self._libc = ctypes.PyDLL(None, use_errno=True)
        self._response = ctypes.create_string_buffer(_MAX_RESPONSE_BYTES)
        self._lock = threading.Lock()

    def is_own_socket(self, client: Endpoint, server: Endpoint) -> bool:
        return self.find_owner_uid(client, server) == os.geteuid()

    def find_owner_uid(self, client: Endpoint, server: Endpoint) -> int | None:
        """Return the uid of the open socket that is connected from `client` to `server`, or None if there is none."""
        request = _build_request(client, server)
        with self._lock:
            descriptor = self._socket.fileno()
            if (
                self._libc.write(descriptor, request, ctypes.c_size_t(len(request))) < 0
                or self._libc.read(descriptor, self._response, ctypes.c_size_t(_MAX_RESPONSE_BYTES)) < 0
            ):
                raise OSError(ctypes.get_errno(), "the lookup of a socket's owner failed")
            message_type, ports, uid, inode = _RESPONSE.unpack_from(self._response)
        # Without a connected match, the kernel returns a listener on the client's port, whose remote port is 0.
        # A socket that its process has closed has the inode 0, and reports root as its owner.
        is_connected = message_type == _SOCK_DIAG_BY_FAMILY and ports == struct.pack("!HH", client[1], server[1])
        return int(uid) if is_connected and inode else None

    def close(self) -> None:
        self._socket.close()


@lru_cache(maxsize=1024)
def _build_request(client: Endpoint, server: Endpoint) -> bytes:
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    client_ip = socket.inet_pton(family, client[0])
    server_ip = socket.inet_pton(family, server[0])
    size = _REQUEST_HEADER.size + _SOCKET_ID.size
    header = _REQUEST_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, family, socket.IPPROTO_TCP, _ALL_STATES)
    return header + _SOCKET_ID.pack(client[1], server[1], client_ip, server_ip, _NO_COOKIE)


class ProcessTableLookup:
    """Searches the connections of the user's processes, starting with those that have matched recently."""

    def __init__(self) -> None:
        self._recent_pids = [os.getpid()]

    def is_own_socket(self, client: Endpoint, server: Endpoint) -> bool:
        if any(_holds_connection(pid, client, server) for pid in self._recent_pids):
            return True
        for pid in reversed(psutil.pids()):
            if _holds_connection(pid, client, server):
                self._recent_pids = [pid, *self._recent_pids][:_MAX_RECENT_PIDS]
                return True
        return False

    def close(self) -> None:
        """The lookup holds no resources."""


def _holds_connection(pid: int, client: Endpoint, server: Endpoint) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.uids().effective == os.geteuid():
            return any(
                normalize_endpoint(*connection.laddr) == client and normalize_endpoint(*connection.raddr) == server
                for connection in process.net_connections("tcp")
                if connection.laddr and connection.raddr
            )
    return False


def normalize_endpoint(host: str, port: int) -> Endpoint:
    """Convert an IPv4-mapped IPv6 address, as dual-stack sockets report it, to IPv4."""
    return host.removeprefix("::ffff:"), port
