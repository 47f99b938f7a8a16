"""Recovery from corrupt files and failed writes, and the retention of snapshots and log records."""

import itertools
import os
import random
import resource
import shutil
import sqlite3
import subprocess
from contextlib import closing

import numpy as np
import pytest

import lexome
from lexome_server.learners.ndl.learner import NdlLearner
from lexome_server.runtime.checkpoint_manager import LARGE_LOG_BYTES, CheckpointPolicy
from oracle import Oracle, assert_close, generate_random_events, parse_events
from processes import start_server_process, wait_until

pytestmark = pytest.mark.backend

EVENTS = generate_random_events(np.random.default_rng(9), 90, 12, 20)


@pytest.fixture(scope="module")
def killed_data_directory(tmp_path_factory):
    """The data directory of a killed server: model `m` has snapshots at 30 and 60 events, and 30 more in its log."""
    data_directory = tmp_path_factory.mktemp("killed")
    with start_server_process(data_directory) as (process, address), lexome.connect(address) as client:
        client.create("other").learn(parse_events("a -> A"))
        model = client.create("m", eta=0.1, eta_d=0.1, dtype="float64")
        for event_count, event in enumerate(EVENTS, 1):
            model.learn([event])
            if event_count in (30, 60):
                model.checkpoint(f"at-{event_count}")
        process.kill()
    return data_directory


@pytest.fixture
def history_directory(killed_data_directory, tmp_path):
    return (
        shutil.copytree(killed_data_directory, tmp_path / "data", copy_function=shutil.copyfile) / "models/m/history-0"
    )


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if not path.name.endswith("-shm")}


def flip_bit(path, generator):
    data = bytearray(path.read_bytes())
    # Most of a log page is unused, so choose among the nonzero bytes.
    data[generator.choice([offset for offset, byte in enumerate(data) if byte])] ^= 1 << generator.randrange(8)
    path.write_bytes(data)


def truncate_file(path, generator):
    os.truncate(path, generator.randrange(path.stat().st_size))


def remove_file(path, generator):
    path.unlink()


@pytest.mark.parametrize("corrupt_file", [flip_bit, truncate_file])
@pytest.mark.parametrize("seed", range(12))
def test_a_corrupt_snapshot_falls_back_to_the_previous_one(start_server, history_directory, corrupt_file, seed):
    corrupt_file(history_directory / "60.h5", random.Random(seed))
    with start_server() as (_, client):
        Oracle(EVENTS).learn(EVENTS).assert_matches(client.model("m"))
    assert (history_directory / "damaged-60.h5").exists()


@pytest.mark.parametrize("name", ["log.db", "log.db-wal", "log.mark"])
@pytest.mark.parametrize(
    ("corrupt_file", "seed"), [*itertools.product([flip_bit, truncate_file], range(8)), (remove_file, 0)]
)
def test_a_corrupt_log_yields_the_complete_model_or_an_error(start_server, history_directory, name, corrupt_file, seed):
    corrupt_file(history_directory / name, random.Random(seed))
    original_files = read_files(history_directory)
    with start_server() as (_, client):
        assert client.model("other").info().events_seen == 1
        try:
            Oracle(EVENTS).learn(EVENTS).assert_matches(client.model("m"))
        except lexome.DamagedError as error:
            assert "model 'm' cannot be loaded" in str(error)
            assert read_files(history_directory).items() >= original_files.items()


def test_an_unrecoverable_model_is_rejected_until_it_is_restored(start_server, history_directory):
    for name in "30.h5", "60.h5":
        flip_bit(history_directory / name, random.Random(0))
    original_files = read_files(history_directory)
    with start_server() as (server, client):
        server.registry.load_all(lambda: False)
        model = client.model("m")
        with pytest.raises(lexome.DamagedError, match=r"60\.h5 is damaged.*30\.h5 is damaged"):
            model.learn(parse_events("a -> A"))
        assert read_files(history_directory) == original_files
        restored = model.restore("at-60")
        assert (restored.events_seen, restored.revision > 90) == (60, True)
    assert read_files(history_directory.with_name("damaged-history-0")) == original_files


def test_an_overwritten_snapshot_is_not_loaded(start_server, history_directory, tmp_path):
    shutil.copyfile(history_directory / "30.h5", history_directory / "60.h5")
    with start_server() as (_, client):
        Oracle(EVENTS).learn(EVENTS).assert_matches(client.model("m"))
        client.model("m").fork("copy")
    snapshot_path = tmp_path / "data/models/copy/history-90/90.h5"
    snapshot_path.unlink()
    shutil.copyfile(history_directory / "30.h5", snapshot_path)
    with start_server() as (_, client), pytest.raises(lexome.DamagedError, match="overwritten"):
        client.model("copy").info()


def test_a_corrupt_log_is_replaced_after_a_clean_shutdown(start_server, history_directory):
    with start_server() as (_, client):
        client.model("m").info()
    truncate_file(history_directory / "log.db", random.Random(0))
    for restart_count in 1, 2:
        with start_server() as (_, client):
            assert client.model("m").learn(parse_events("a -> A")).events_seen == 90 + restart_count


@pytest.mark.parametrize(("budget_bytes", "expected_count"), [(None, 2), (1, 1)])
def test_snapshots_and_log_records_are_retained_within_the_disk_budget(
    start_server, tmp_path, budget_bytes, expected_count
):
    history_directory = tmp_path / "data/models/m/history-0"
    with start_server(checkpoint_policy=CheckpointPolicy(0, budget_bytes)) as (_, client):
        model = client.create("m")
        for event in EVENTS[:5]:
            wait_until((history_directory / f"{model.learn([event]).revision}.h5").exists)
    assert sorted(int(path.stem) for path in history_directory.glob("*.h5")) == [4, 5][-expected_count:]
    with closing(sqlite3.connect(history_directory / "log.db")) as log:
        assert [revision for (revision,) in log.execute("SELECT revision FROM entries")] == [4, 5][-expected_count:]


@pytest.mark.parametrize("save_seconds", [0.001, 1, 30, 54])
@pytest.mark.parametrize("log_bytes", [0, 2 * LARGE_LOG_BYTES])
def test_the_checkpoint_interval_bounds_the_save_cost_and_the_replay_time(save_seconds, log_bytes):
    assert 10 * save_seconds < CheckpointPolicy().get_interval_seconds(save_seconds, log_bytes) <= 600


def test_a_partially_committed_change_is_not_served_or_replayed(start_server, monkeypatch):
    def commit_and_fail(learner, staged_batch, commit=NdlLearner.commit_batch):
        commit(learner, staged_batch)
        raise MemoryError

    with start_server() as (_, client):
        model = client.create("m", eta=0.1, dtype="float64")
        model.learn(parse_events("a -> A"))
        with monkeypatch.context() as patch, pytest.raises(lexome.LexomeError, match="failed in a change"):
            patch.setattr(NdlLearner, "commit_batch", commit_and_fail)
            model.learn(parse_events("a -> B"))
        assert_close(model.weights(), [[0.1]])


def test_a_failed_log_write_is_not_acknowledged(tmp_path):
    with (
        start_server_process(tmp_path, stderr=subprocess.DEVNULL) as (process, address),
        lexome.connect(address) as client,
    ):
        model = client.create("m", eta=1e-6, eta_d=0, dtype="float64")
        wait_until(client.healthy)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (600_000, resource.RLIM_INFINITY))
        with pytest.raises(lexome.ExhaustedError, match="log cannot be written") as raised:
            model.learn(parse_events("a -> A") * 10**6)
        assert model.info().events_seen == raised.value.learned > 0
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        event_count = model.learn(parse_events("a -> A")).events_seen
        assert_close(model.weights(), [[1 - (1 - 1e-6) ** event_count]])


@pytest.mark.parametrize("mark_content", [None, b"", b"garbage"])
def test_a_log_without_a_mark_is_rejected(start_server, history_directory, mark_content):
    os.truncate(history_directory / "log.db-wal", (history_directory / "log.db-wal").stat().st_size * 3 // 4)
    (history_directory / "log.mark").unlink()
    if mark_content is not None:
        (history_directory / "log.mark").write_bytes(mark_content)
    with start_server() as (_, client), pytest.raises(lexome.DamagedError, match=r"log\.mark is missing or damaged"):
        client.model("m").info()


def test_the_mark_is_synced_once_after_each_snapshot(start_server, tmp_path, monkeypatch):
    synced_inodes = []
    with start_server() as (_, client):
        model = client.create("m")
        monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.append(os.fstat(descriptor).st_ino))
        mark_inode = (tmp_path / "data/models/m/history-0/log.mark").stat().st_ino
        for expected_count in (1, 2):
            for event in EVENTS[:3]:
                model.learn([event])
            assert synced_inodes.count(mark_inode) == expected_count
            model.checkpoint("x")


def test_a_killed_servers_log_is_synced_before_its_model_is_served(start_server, history_directory, monkeypatch):
    synced_inodes = []

    def record_sync(descriptor, fsync=os.fsync):
        synced_inodes.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_sync)
    wal_inode = (history_directory / "log.db-wal").stat().st_ino
    with start_server() as (_, client):
        assert client.model("m").info().events_seen == 90
        assert wal_inode in synced_inodes
