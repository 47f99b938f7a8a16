"""A real Ray cluster of two nodes on this machine, for tests and benchmarks.

Ray listens on all addresses, runs code for anyone who can connect, and queries the network about its host. It is
therefore started only inside a network namespace that has nothing but loopback, which `tests/isolate` creates.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from processes import wait_until

NOT_ISOLATED_REASON = "Ray is started only in a network namespace with nothing but loopback; run under tests/isolate"


def is_network_isolated():
    return [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]


class LocalRayNodes:
    """A context manager for a head node and a worker node, each with one CPU. It enables token authentication."""

    def __init__(self, node_memory_bytes=4 * 10**9):
        self.address = "127.0.0.1:6379"
        self._node_memory_bytes = node_memory_bytes
        self._node_processes = []

    def __enter__(self):
        if not is_network_isolated():
            raise RuntimeError(NOT_ISOLATED_REASON)
        self._temp_directory = Path(tempfile.mkdtemp())  # a short path, because it contains sockets
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token")
        os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(24).hex())
        self._start_node("--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self._temp_directory}")
        self.add_node()
        return self

    def __exit__(self, *_):
        while self._node_processes:
            self.kill_last_node()
        shutil.rmtree(self._temp_directory)

    def add_node(self):
        self._start_node(f"--address={self.address}")

    def kill_last_node(self):
        """Send SIGKILL to all processes of the newest node, which simulates a power failure."""
        node = self._node_processes.pop()
        for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()

    def find_actor_processes(self):
        """Return a list of the shard actors' processes for each node."""
        processes_by_node = [psutil.Process(node.pid).children(recursive=True) for node in self._node_processes]
        return [
            [process for process in processes if _read_command_line(process).startswith("ray::ShardActor")]
            for processes in processes_by_node
        ]

    def _start_node(self, *role_options):
        node_index = len(self._node_processes)
        command = [
            Path(sys.executable).with_name("ray"),
            "start",
            "--block",
            "--disable-usage-stats",
            *role_options,
            f"--node-ip-address=127.0.0.{node_index + 1}",
            "--num-cpus=1",
            "--num-gpus=0",
            f"--memory={self._node_memory_bytes}",
            f"--object-store-memory={2**29}",
        ]
        # The actors unpickle classes from this directory.
        python_path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1"}
        log_path = self._temp_directory / f"node-{node_index}.log"
        with log_path.open("w") as log_file:
            node = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=environment)
        self._node_processes.append(node)
        wait_until(lambda: "runtime started" in log_path.read_text() or node.poll() is not None)
        if node.poll() is not None:
            raise RuntimeError(log_path.read_text())


def _read_command_line(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""
