"""Write the fixtures of the installed Lexome's storage format: `python generate.py OUTPUT_DIRECTORY`.

Run it once for each new format. Existing fixtures are never regenerated, since every later version must open them.
"""

import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import lexome
from lexome_protos import server_discovery

EVENTS = [(["a", "b"], ["A"]), (["b", "ü"], ["B"])]
START_TIMEOUT_SECONDS = 600


def read_server_address(data_directory):
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with server_discovery.open_server_lock(data_directory) as lock:
            endpoint = server_discovery.ServerEndpoint.read(lock)
        if endpoint:
            return endpoint.address
        time.sleep(0.1)
    raise TimeoutError("the server did not start")


@contextmanager
def record_archive(archive_path):
    """Yield a client, then kill its server, so that the logs must be replayed, and archive the models."""
    with tempfile.TemporaryDirectory() as data_directory:
        command = [sys.executable, "-m", "lexome", "serve", "--data", data_directory, "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command) as process:
            try:
                with lexome.connect(read_server_address(Path(data_directory))) as client:
                    yield client
            finally:
                process.kill()
        with tarfile.open(archive_path, "w:gz") as archive:
            archive.add(Path(data_directory) / "models", "models", filter=filter_member)


def filter_member(member):
    if member.name.endswith("-shm"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def create_ndl_models(client, output_directory):
    model = client.create("m", eta=0.1, eta_d=0.1, dtype="float64")
    model.learn(EVENTS[:1])
    model.checkpoint("two")
    model.learn(EVENTS[1:])
    model.checkpoint("two")
    model.export(output_directory / "checkpoint.h5")
    model.restore("two")
    model.configure(eta=0.2)
    model.learn([({"a": 0.5}, {"B": 2})])
    with tempfile.TemporaryDirectory() as directory:
        events_path = Path(directory) / "events.tab"
        events_path.write_text("a_b\tA\nb_ü\tB\n", encoding="utf-8")
        model.learn(lexome.read(events_path))
    solved_model = client.create("solved", dtype="float64", keep_counts=True)
    solved_model.learn(EVENTS)
    solved_model.solve()


def create_recurrent_models(client, output_directory):
    """`saved` has its one context in a snapshot. `logged` has a second one in its log."""
    for name in ("saved", "logged"):
        model = client.create(name, kind="srn", hidden=4, dtype="float64")
        model.learn([lexome.Event(*event, "ada@example.org") for event in EVENTS])
        model.checkpoint("x")
    model.export(output_directory / "sequences.h5")
    model.learn([lexome.Event(*event, "bob@example.org") for event in EVENTS])


def main():
    output_directory = Path(sys.argv[1])
    with record_archive(output_directory / "data.tar.gz") as client:
        create_ndl_models(client, output_directory)
    with record_archive(output_directory / "sequences.tar.gz") as client:
        create_recurrent_models(client, output_directory)


if __name__ == "__main__":
    main()
