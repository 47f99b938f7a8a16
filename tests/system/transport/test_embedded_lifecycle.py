"""When an embedded server process starts and stops."""

import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lexome
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from oracle import assert_close, parse_events
from processes import read_endpoint, wait_until


def test_embedded_server_runs_until_its_last_client_closes(tmp_path):
    with ThreadPoolExecutor() as executor:
        first_client, second_client = executor.map(lexome.open, [tmp_path] * 2)
    socket_directory = Path(read_endpoint(tmp_path).socket.removeprefix("unix:")).parent
    assert stat.S_IMODE(socket_directory.stat().st_mode) == 0o700
    first_client.create("m", eta=0.1, dtype="float64").learn(parse_events("a -> A"))
    first_client.close()
    model = second_client.model("m")
    model.learn(parse_events("a -> B"))
    second_client.close()
    assert read_endpoint(tmp_path) is None
    assert not socket_directory.exists()
    with pytest.raises(lexome.UnavailableError, match="closed"):
        model.info()
    with lexome.open(tmp_path) as client:
        assert_close(client.model("m").weights(), [[0.09], [0.1]])


def test_embedded_server_saves_and_stops_when_its_client_is_killed(tmp_path):
    script = (
        "import lexome, os, sys; lexome.open(sys.argv[1]).create('m').learn([('hi', ['HI'])]); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    wait_until(lambda: read_endpoint(tmp_path) is None)
    with lexome.open(tmp_path) as client:
        assert client.model("m").info().events_seen == 1


def test_missing_socket_or_invalid_data_directory_raises_unavailable_error(tmp_path):
    with lexome.connect(f"unix:{tmp_path}/absent") as client, pytest.raises(lexome.UnavailableError, match="absent"):
        client.models()
    (tmp_path / "file").touch()
    with pytest.raises(lexome.UnavailableError, match="data directory"):
        lexome.open(tmp_path / "file")


def test_public_server_waits_for_an_embedded_one_to_stop(tmp_path):
    with lexome.open(tmp_path) as client:
        client.create("m")
        threading.Timer(1, client.close).start()
        with Server(tmp_path, ServerConfig("127.0.0.1:0")) as server:
            assert server.registry.data_directory.list_model_names() == ["m"]
