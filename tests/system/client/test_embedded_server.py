"""The embedded server's log, its timeouts, and starting on a full disk."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import lexome
from lexome_protos import server_discovery, server_log
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from processes import read_endpoint, wait_until


def test_log_survives_a_crash_and_stays_bounded(tmp_path):
    log_path = server_log.get_log_path(tmp_path)
    with lexome.open(tmp_path) as client:
        model = client.create("m")
        first_log = log_path.read_text()
        assert '"loaded"' in first_log
        os.kill(read_endpoint(tmp_path).pid, signal.SIGKILL)
        model.info()
        assert log_path.read_text().startswith(first_log)
        assert log_path.read_text().count('"loaded"') == 2
        with log_path.open("a") as log_file:
            log_file.write("x" * server_log.MAX_LOG_BYTES)
        wait_until(lambda: log_path.stat().st_size < 1000)
    assert (tmp_path / "lexome-server.log.1").read_text().startswith(first_log)
    assert '"stopping"' in log_path.read_text()


def test_open_and_close_time_out_on_a_suspended_server(tmp_path):
    client = lexome.open(tmp_path)
    client._connection.timeout = 0.2  # not for the start, whose duration depends on the host
    server_pid = read_endpoint(tmp_path).pid
    os.kill(server_pid, signal.SIGSTOP)
    try:
        with pytest.raises(lexome.DeadlineExceededError):
            lexome.open(tmp_path, timeout=0.2)
        with pytest.raises(lexome.DeadlineExceededError, match=r"to stop: it made no progress for 0.2 s"):
            client.close()
    finally:
        os.kill(server_pid, signal.SIGCONT)
    wait_until(lambda: read_endpoint(tmp_path) is None)


@pytest.mark.parametrize("open_lock", [server_discovery.open_server_lock, server_discovery.open_clients_lock])
def test_open_times_out_on_a_lock_that_is_never_released(tmp_path, open_lock):
    with open_lock(tmp_path) as lock:
        lock.acquire()
        with pytest.raises(lexome.DeadlineExceededError, match="no progress"):
            lexome.open(tmp_path, timeout=0.2)


def test_close_waits_for_a_save_that_takes_longer_than_the_timeout(tmp_path, monkeypatch):
    server = Server(tmp_path, ServerConfig())
    save_finished = threading.Event()

    def save_slowly(close_registry=server.registry.close):
        time.sleep(3)
        close_registry()
        save_finished.set()

    monkeypatch.setattr(server.registry, "close", save_slowly)
    client = lexome.open(tmp_path, timeout=2)
    threading.Thread(target=server.stop).start()
    client.close()
    assert save_finished.is_set()


def test_stalled_shutdown_exits_the_process():
    script = (
        "import time; from lexome_server.application.shutdown_watchdog import *;"
        "start_shutdown_watchdog(ProgressCounter(), 0.1); time.sleep(60)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert "the shutdown made no progress" in result.stdout


FULL_DISK_SCRIPT = """
import contextlib, pathlib, subprocess, sys, lexome
mount_point = pathlib.Path(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", mount_point], check=True)
with lexome.open(mount_point / "data") as client:
    client.create("m")
for _ in range(2):
    (mount_point / "data/lexome-server.log").unlink()
    with contextlib.suppress(OSError), (mount_point / "filler").open("ab", buffering=0) as filler:
        for _ in range(4097):
            filler.write(bytes(4096))
    with lexome.open(mount_point / "data") as client:
        print(client.models())
"""


def test_server_starts_repeatedly_on_a_full_disk(tmp_path):
    unshare_command = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("needs a private mount namespace")
    output = subprocess.check_output([*unshare_command, sys.executable, "-c", FULL_DISK_SCRIPT, tmp_path], text=True)
    assert output.splitlines() == ["['m']"] * 2
