"""The embedded server that a process's estimators share."""

import os
import signal
import subprocess
import sys

from lexome_protos import server_discovery
from processes import wait_until

SCRIPT = """
import glob, os, sys, tempfile
import lexome, lexome.aio
assert not {"sklearn", "river"} & set(sys.modules)
from lexome.estimators.scratch import ScratchModel
scratch_models = [ScratchModel(None) for _ in range(2)]
model_names = [scratch_model.get_or_create_model().name for scratch_model in scratch_models]
[data_directory] = glob.glob(tempfile.gettempdir() + "/lexome-estimators-*")
assert sorted(os.listdir(data_directory + "/models")) == sorted(model_names)
if "--kill" in sys.argv:
    os.kill(os.getpid(), 9)
"""


def is_unlocked(data_directory):
    with (
        server_discovery.open_server_lock(data_directory) as server_lock,
        server_discovery.open_clients_lock(data_directory) as clients_lock,
    ):
        return server_lock.acquire(shared=True, wait=False) and clients_lock.acquire(shared=True, wait=False)


def test_estimators_share_one_data_directory_and_stale_ones_are_deleted(tmp_path):
    def run_script(*arguments):
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", SCRIPT, *arguments], env=environment, timeout=60).returncode

    assert run_script("--kill") == -signal.SIGKILL
    [stale_directory] = tmp_path.glob("lexome-estimators-*")
    wait_until(lambda: is_unlocked(stale_directory))
    assert run_script() == 0
    assert not list(tmp_path.glob("lexome-estimators-*"))
