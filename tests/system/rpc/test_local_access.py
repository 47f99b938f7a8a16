"""Access control between the users of one host, and exclusive binding of a unix socket."""

import os
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import lexome
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from lexome_server.rpc.authentication import AccessPolicy
from processes import run_command

TOKEN = "write-0123456789abcdef"
OTHER_UID = 12345

# The imports precede setuid, because the other user may be unable to read the installation.
CLIENT_SCRIPT = """
import encodings.idna, http.client, os, sys
import grpc_health.v1.health_pb2_grpc, lexome
uid, address, metrics_port, token = sys.argv[1:]
os.setuid(int(uid))
client = lexome.connect(address, token or None)
for call in client.healthy, client.models, lambda: client.model("m").learn([(["a"], ["A"])]).learned:
    try:
        print(call())
    except lexome.LexomeError as error:
        print(type(error).__name__)
connection = http.client.HTTPConnection("127.0.0.1", int(metrics_port))
connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"})
print(connection.getresponse().status)
"""
ADMITTED_OUTPUT = ["True", "['m']", "1", "200"]

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a client as another user")


def run_client(server, uid, token=""):
    """Run CLIENT_SCRIPT as user `uid`, and return its results for a health check, a read, a change and a scrape."""
    command = [sys.executable, "-c", CLIENT_SCRIPT, str(uid), server.address, str(server.metrics_port), token]
    return subprocess.check_output(command, text=True, timeout=120).splitlines()


@pytest.fixture
def public_directory():
    """A directory that every user can enter, and a umask that restricts nothing."""
    previous_umask = os.umask(0)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)
    os.umask(previous_umask)


@requires_root
@pytest.mark.parametrize(
    ("listen", "access_policy", "expected_output"),
    [
        ("127.0.0.1:0", AccessPolicy(), ["True", "UnauthenticatedError", "UnauthenticatedError", "401"]),
        ("127.0.0.1:0", AccessPolicy(insecure=True), ADMITTED_OUTPUT),
        ("127.0.0.1:0", AccessPolicy(TOKEN), ADMITTED_OUTPUT),
        ("unix:{}/socket", AccessPolicy(), ["UnavailableError"] * 3 + ["401"]),
        ("unix:{}/socket", AccessPolicy(insecure=True), ADMITTED_OUTPUT),
    ],
)
def test_another_user_requires_a_token_or_an_insecure_server(
    start_server, public_directory, listen, access_policy, expected_output
):
    address = listen.format(public_directory)
    with start_server(listen=address, metrics="127.0.0.1:0", access_policy=access_policy) as (server, client):
        client.create("m")
        server.mark_ready()
        assert run_client(server, OTHER_UID, access_policy.token or "") == expected_output


def test_another_process_of_the_same_user_requires_no_token(start_server):
    with start_server(listen="localhost:0", metrics="127.0.0.1:0") as (server, client):
        client.create("m")
        server.mark_ready()
        assert run_client(server, os.geteuid()) == ADMITTED_OUTPUT


def test_models_are_private_in_a_public_data_directory(start_server, public_directory):
    (public_directory / "models").mkdir()
    with start_server(public_directory) as (_, client):
        client.create("m")
        assert stat.S_IMODE((public_directory / "models").stat().st_mode) == 0o700
    assert stat.S_IMODE(public_directory.stat().st_mode) == 0o755


@pytest.mark.parametrize("scheme", ["unix:", "unix://"])
def test_second_server_on_a_unix_socket_is_rejected(start_server, public_directory, tmp_path, scheme):
    socket_path = public_directory / "socket"
    with socket.socket(socket.AF_UNIX) as stale_socket:  # as a killed server leaves it
        stale_socket.bind(str(socket_path))
    with start_server(listen=f"unix:{socket_path}") as (server, client):
        client.create("m")
        with pytest.raises(lexome.UnavailableError, match="it is in use"):
            Server(tmp_path / "second", ServerConfig(f"{scheme}{socket_path}"))
        with lexome.connect(server.address) as new_client:
            assert new_client.models() == ["m"]
        assert list(public_directory.iterdir()) == [socket_path]


@pytest.mark.parametrize("variable", ["LEXOME_TOKEN", "LEXOME_READ_TOKEN"])
def test_empty_token_is_rejected(tmp_path, variable):
    result = run_command("serve", "--data", tmp_path, "--listen", "127.0.0.1:0", **{variable: ""})
    assert result.returncode == 1
    assert variable in result.stderr
