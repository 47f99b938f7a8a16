"""A server on a real file system that runs out of space."""

import itertools
import math
import subprocess
from contextlib import closing

import numpy as np
import pytest

import lexome
from lexome_server.runtime.checkpoint_manager import CheckpointPolicy
from lexome_server.storage import event_log
from oracle import assert_close, parse_events

pytestmark = pytest.mark.backend


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system requires root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_rejects_changes_and_loses_no_event(start_server, small_disk):
    (small_disk / "filler").write_bytes(bytes(20 * 2**20))
    event = ([f"c{index}" for index in range(1000)], [f"O{index}" for index in range(800)])
    with start_server(small_disk / "data") as (_, client):
        model = client.create("m", eta=1e-8, eta_d=0, dtype="float64")
        with pytest.raises(lexome.ExhaustedError, match="disk is full") as raised:
            model.learn(itertools.repeat(event, 10**5))
        learned_count = raised.value.learned
        with pytest.raises(lexome.ExhaustedError, match="disk is full"):
            model.checkpoint("x")
        assert model.classify(["c1"]).events_seen == learned_count > 0
        assert model.checkpoints() == []
    fill_disk(small_disk / "filler")
    with start_server(small_disk / "data") as (_, client):
        model = client.model("m")
        assert model.info().events_seen == learned_count
        (small_disk / "filler").unlink()
        model.learn([event])
        assert model.checkpoint("x").events_seen == learned_count + 1
        assert_close(model.weights(outcomes=["O0"], cues=["c0"]), [[(1 - (1 - 1e-5) ** (learned_count + 1)) / 1000]])


def fill_disk(path):
    with pytest.raises(OSError, match="No space"), path.open("ab", buffering=0) as file:
        for _ in range(10_000):
            file.write(bytes(4096))


def test_the_server_starts_repeatedly_on_a_disk_that_is_kept_full(start_server, small_disk):
    with start_server(small_disk / "data") as (_, client):
        client.create("m").learn(parse_events("a -> A"))
    for _ in range(3):
        fill_disk(small_disk / "filler")
        with start_server(small_disk / "data") as (_, client):
            assert client.model("m").info().events_seen == 1
            fill_disk(small_disk / "filler")


def test_low_disk_space_replaces_the_log_with_a_snapshot(start_server, small_disk):
    event = ([f"c{index}" for index in range(1000)], ["A"])
    with start_server(small_disk / "data", checkpoint_policy=CheckpointPolicy(interval=math.inf)) as (_, client):
        model = client.create("m", eta=1e-8, eta_d=0, dtype="float64")
        for _ in range(200):  # 40 MB of log records
            model.learn([event] * 100)
        assert model.info().events_seen == 20_000


@pytest.mark.parametrize("record_bytes", [1000, 2**20])
def test_trimming_a_large_log_needs_little_disk_space(small_disk, record_bytes):
    path = small_disk / "log.db"
    event_log.create_log_file(path, event_log.LogRecord(0, {}))
    last_revision = 20 * 2**20 // record_bytes
    with closing(event_log.EventLog(path, 0)) as log:
        for revision in range(1, last_revision + 1):
            log.append_record(event_log.LogRecord(revision, {}, [np.ones(record_bytes // 8)]))
            if revision % (last_revision // 20) == 0:
                log.sync_revision(revision)
        log.sync_revision(last_revision)
        log.delete_records_before(last_revision, is_disk_low=True)
        assert log.get_disk_usage() < 2 * 2**20
    assert [record.revision for record in event_log.read_records(path, 0)] == [last_revision]
