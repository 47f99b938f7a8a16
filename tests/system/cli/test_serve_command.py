"""The commands `serve` and `health`."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import lexome
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from oracle import parse_events
from processes import run_command, start_server_process, wait_until


def test_sigterm_during_a_stream_keeps_exactly_the_acknowledged_events(tmp_path):
    events = itertools.islice(itertools.cycle(parse_events("a -> A", "b -> B")), 10**8)
    with (
        start_server_process(tmp_path) as (process, address),
        lexome.connect(address, patience=0) as client,
        ThreadPoolExecutor() as executor,
    ):
        model = client.create("m")
        learn_future = executor.submit(model.learn, events)
        wait_until(lambda: model.info().events_seen > 10_000)
        with lexome.open(tmp_path) as second_client:  # connects to the same server, and leaves it running
            assert second_client.models() == ["m"]
        process.terminate()
        assert process.wait() == 0
        error = learn_future.exception()
    assert isinstance(error, lexome.UnavailableError)
    with lexome.open(tmp_path) as client:
        assert client.model("m").info().events_seen == error.learned


def test_serve_fails_if_the_data_directory_or_the_port_is_in_use(server, client, tmp_path):
    result = run_command("serve", "--data", server.registry.data_directory.path, "--listen", "127.0.0.1:0")
    assert result.returncode == 1
    assert "another server" in result.stderr
    result = run_command("serve", "--data", tmp_path, "--listen", server.address)
    assert result.returncode == 1
    assert "cannot listen" in result.stderr
    assert client.create("after-failed-serve").info().events_seen == 0


@pytest.mark.parametrize("environment", [{}, {"LEXOME_ALLOW_CLEARTEXT_TOKEN": "1"}], ids=["default", "client variable"])
def test_public_address_without_a_token_requires_the_insecure_flag(tmp_path, environment):
    result = run_command("serve", "--data", tmp_path, "--listen", "0.0.0.0:0", **environment)
    assert result.returncode == 1
    assert "--insecure" in result.stderr


def test_health_starts_no_server_and_ignores_an_embedded_one(tmp_path):
    data_directory = tmp_path / "data"

    def check_health():
        result = run_command("health", "--data", data_directory)
        return result.returncode, result.stdout

    assert check_health() == (1, "NOT_SERVING\n")
    assert not data_directory.exists()
    for listen_address, expected in (None, (1, "NOT_SERVING\n")), ("127.0.0.1:0", (0, "SERVING\n")):
        with Server(data_directory, ServerConfig(listen_address)) as server:
            server.mark_ready()
            assert check_health() == expected
