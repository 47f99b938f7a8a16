"""Looking up the owner of a loopback connection, with real sockets."""

import os
import socket
from contextlib import closing

import pytest

from lexome_server.rpc.socket_owner import NetlinkLookup, ProcessTableLookup, create_socket_owner_lookup


@pytest.fixture(params=[NetlinkLookup, ProcessTableLookup])
def lookup(request):
    with closing(request.param()) as lookup:
        yield lookup


@pytest.fixture(params=["127.0.0.1", "::1"])
def listener(request):
    try:
        listener = socket.create_server((request.param, 0), family=socket.getaddrinfo(request.param, 0)[0][0])
    except OSError:
        pytest.skip(f"this host has no {request.param}")
    with listener:
        yield listener


def test_linux_uses_the_netlink_lookup():
    with closing(create_socket_owner_lookup()) as lookup:
        assert isinstance(lookup, NetlinkLookup)


def test_connection_is_found_only_while_it_is_open(lookup, listener):
    server_endpoint = listener.getsockname()[:2]
    with socket.create_connection(server_endpoint) as client, listener.accept()[0]:
        client_endpoint = client.getsockname()[:2]
        assert lookup.is_own_socket(client_endpoint, server_endpoint)
        assert not lookup.is_own_socket(client_endpoint, (server_endpoint[0], server_endpoint[1] - 1))
        client.shutdown(socket.SHUT_WR)
        assert lookup.is_own_socket(client_endpoint, server_endpoint)
        client.close()  # the kernel keeps the closed socket, and reports root as its owner
        assert not lookup.is_own_socket(client_endpoint, server_endpoint)


def test_listener_on_the_client_port_is_not_a_connection(lookup, listener):
    endpoint = listener.getsockname()[:2]
    assert not lookup.is_own_socket(endpoint, (endpoint[0], endpoint[1] - 1))


def test_dual_stack_socket_is_found_by_its_ipv4_address(lookup):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this host has no dual-stack sockets")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server_endpoint = listener.getsockname()
        with socket.create_connection(("::ffff:127.0.0.1", server_endpoint[1])) as client:
            assert lookup.is_own_socket(("127.0.0.1", client.getsockname()[1]), server_endpoint)


def test_socket_of_another_user_is_not_own(lookup, listener, monkeypatch):
    server_endpoint = listener.getsockname()[:2]
    other_uid = os.geteuid() + 1
    with socket.create_connection(server_endpoint) as client:
        monkeypatch.setattr(os, "geteuid", lambda: other_uid)
        assert not lookup.is_own_socket(client.getsockname()[:2], server_endpoint)
