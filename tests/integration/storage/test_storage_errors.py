"""Operating-system errors and exhausted resources are never reported as corruption, and lose no data."""

import errno
import functools
import os
import resource
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

import lexome
from lexome_protos.errors import DeadlineExceededError
from lexome_server.concurrency.cancellation import CallCancelledError, bind_cancellation_check
from lexome_server.importing import sandbox
from lexome_server.model.producer_table import IdempotencyKey
from lexome_server.runtime.model_status import ModelStatus, StatusReport
from lexome_server.storage import event_log, filesystem
from oracle import assert_close, parse_events
from processes import start_server_process

LARGE_EVENT = ([f"c{index}" for index in range(1000)], [f"O{index}" for index in range(1000)])
SMALL_BUDGET_BYTES = 5 * 10**6  # less than a model that has learned LARGE_EVENT


@pytest.fixture
def history_directory(start_server, tmp_path):
    """Model `m` after a clean stop, with snapshots at 1 and 2 events. Checkpoint `one` is the first of them."""
    with start_server() as (_, client):
        model = client.create("m", eta=0.1, eta_d=0, dtype="float64")
        model.learn(parse_events("a -> A"))
        model.checkpoint("one")
        model.learn(parse_events("a -> A"))
    return tmp_path / "data/models/m/history-0"


def list_files(history_directory):
    return sorted(path.name for path in history_directory.iterdir() if not path.name.endswith(("-wal", "-shm")))


def corrupt_file(path):
    path.chmod(0o600)
    os.truncate(path, 3000)


def raise_error(error):
    def fail(*_args, **_kwargs):
        raise error

    return fail


@contextmanager
def limit_descriptors(spare_count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + spare_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextmanager
def exhaust_descriptors(spare_count):
    descriptors = []
    with limit_descriptors(64):
        try:
            with pytest.raises(OSError, match="Too many open files"):
                while True:
                    descriptors.append(os.open(os.devnull, os.O_RDONLY))
            for _ in range(spare_count):
                os.close(descriptors.pop())
            yield
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


@pytest.mark.parametrize("spare_count", range(4))
def test_a_load_without_descriptors_changes_no_file(start_server, history_directory, spare_count):
    expected_files = list_files(history_directory)
    with start_server() as (server, client):
        with exhaust_descriptors(spare_count), pytest.raises((OSError, lexome.ExhaustedError)):
            server.registry.call_with_model("m", lambda model: model.get_info())
        assert list_files(history_directory) == expected_files
        assert_close(client.model("m").weights(), [[0.19]])


def test_a_listing_without_descriptors_is_rejected(start_server, history_directory):
    with start_server() as (_, client):
        assert client.models() == ["m"]
        with exhaust_descriptors(0), pytest.raises(lexome.ExhaustedError, match="file descriptors"):
            client.models()


def test_models_are_unloaded_to_stay_within_the_descriptor_limit(tmp_path):
    # A separate process, because the test process has an arbitrary number of descriptors open.
    set_limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (80, 80))
    with start_server_process(tmp_path, preexec_fn=set_limit) as (_, address), lexome.connect(address) as client:
        models = [client.create(f"m{index}") for index in range(20)]
        assert [model.learn(parse_events("a -> A")).events_seen for model in models] == [1] * 20


def test_a_locked_log_is_not_corrupt(start_server, history_directory, monkeypatch):
    expected_files = list_files(history_directory)
    monkeypatch.setattr(sqlite3, "connect", functools.partial(sqlite3.connect, timeout=0))
    with start_server() as (server, client):
        with closing(sqlite3.connect(history_directory / "log.db")) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
            with pytest.raises(lexome.LexomeError, match="database is locked"):
                client.model("m").info()
        assert server.registry.list_statuses()[0].status is ModelStatus.FAILED
        assert list_files(history_directory) == expected_files
        assert client.model("m").info().events_seen == 2
        assert server.registry.list_statuses() == [StatusReport("m", ModelStatus.LOADED)]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), OSError("no errno"), KeyError("cannot open")])
def test_a_failed_snapshot_read_is_not_corruption(start_server, history_directory, monkeypatch, error):
    expected_files = list_files(history_directory)
    with start_server() as (_, client):
        with monkeypatch.context() as patch, pytest.raises(lexome.LexomeError) as raised:
            patch.setattr(h5py.Dataset, "__getitem__", raise_error(error))
            client.model("m").info()
        assert not isinstance(raised.value, lexome.DamagedError)
        assert client.model("m").info().events_seen == 2
        assert list_files(history_directory) == expected_files


def test_a_transient_sqlite_corruption_error_is_a_read_error(history_directory, monkeypatch):
    error = sqlite3.DatabaseError("database disk image is malformed")
    error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
    connect_functions = iter([raise_error(error), sqlite3.connect])
    monkeypatch.setattr(sqlite3, "connect", lambda *args, **kwargs: next(connect_functions)(*args, **kwargs))
    with pytest.raises(OSError, match="transient read error"):
        list(event_log.read_records(history_directory / "log.db", 1))


def test_link_copies_only_where_hard_links_are_unsupported(tmp_path, monkeypatch):
    (tmp_path / "source").write_text("content")
    monkeypatch.setattr(Path, "hardlink_to", raise_error(OSError(errno.EIO, "I/O error")))
    with pytest.raises(OSError, match="I/O error"):
        filesystem.link_or_copy(tmp_path / "source", tmp_path / "target")
    monkeypatch.setattr(Path, "hardlink_to", raise_error(OSError(errno.EPERM, "not permitted")))
    filesystem.link_or_copy(tmp_path / "source", tmp_path / "target")
    assert (tmp_path / "target").read_text() == "content"


@pytest.mark.parametrize("has_unsaved_change", [False, True])
def test_a_full_disk_keeps_the_only_valid_snapshot(start_server, history_directory, monkeypatch, has_unsaved_change):
    with start_server() as (server, client):
        model = client.model("m")
        expected_count = model.learn(parse_events("a -> A") * has_unsaved_change).events_seen
        corrupt_file(history_directory / "2.h5")
        monkeypatch.setattr(server.registry.data_directory.disk, "get_free_bytes", lambda include_reserve=False: 1)
        with pytest.raises(lexome.ExhaustedError, match="disk is full"):
            model.export(history_directory.parents[3] / "export.h5")
        assert server.registry.list_statuses()[0].status is ModelStatus.FAILED
        assert server.registry.loaders["m"].status_tracker.failure_counts["save"] == 1
    with start_server() as (_, client):
        assert_close(client.model("m").weights(), [[1 - 0.9**expected_count]])


def test_a_restore_keeps_the_current_state_although_its_checkpoint_is_corrupt(start_server, history_directory):
    with start_server() as (_, client):
        model = client.model("m")
        model.info()
        model.checkpoint("two")
        corrupt_file(history_directory / "2.h5")
        model.restore("one")
        assert model.restore("before-restore-2").events_seen == 2


def test_checkpoints_are_usable_without_a_history_directory(start_server, history_directory):
    shutil.copytree(history_directory.parent / "checkpoints", history_directory.parents[1] / "copy/checkpoints")
    shutil.rmtree(history_directory)
    with start_server() as (server, client):
        with pytest.raises(lexome.DamagedError, match="history directory is missing"):
            client.model("m").info()
        assert [report.status for report in server.registry.list_statuses()] == [
            ModelStatus.UNLOADED,
            ModelStatus.DAMAGED,
        ]
        assert client.model("m").restore("one").events_seen == 1
        client.model("copy").delete_checkpoint("one")
        assert client.create("copy").info().events_seen == 0


def test_checkpoints_of_another_program_are_not_a_model(start_server, tmp_path):
    path = tmp_path / "data/models/keras/checkpoints/best.h5"
    path.parent.mkdir(parents=True)
    h5py.File(path, "w").close()
    with start_server() as (_, client), pytest.raises(lexome.NotFoundError):
        client.delete("keras")
    assert path.exists()


def test_deleting_a_checkpoint_syncs_its_directory(start_server, history_directory, monkeypatch):
    synced_paths = []
    with start_server() as (_, client):
        monkeypatch.setattr(filesystem, "sync_path", synced_paths.append)
        client.model("m").delete_checkpoint("one")
    assert history_directory.parent / "checkpoints" in synced_paths


@pytest.mark.parametrize("discard", [False, True])
def test_a_model_over_the_memory_budget_is_exported_and_restored(start_server, tmp_path, discard):
    with start_server() as (_, client):
        model = client.create("m", eta=1e-4, eta_d=0, dtype="float64")
        model.learn(parse_events("a -> A"))
        model.checkpoint("small")
        last_revision = model.learn([LARGE_EVENT]).revision
    with start_server(memory=SMALL_BUDGET_BYTES) as (server, client):
        model = client.model("m")
        with pytest.raises(lexome.ExhaustedError, match="memory"):
            model.info()
        assert server.registry.list_statuses()[0].status is ModelStatus.EXHAUSTED
        model.export(tmp_path / "export.h5")
        assert model.checkpoint("large").events_seen == 2
        model.delete_checkpoint("large")
        info = model.restore("small", discard=discard)
        assert (info.events_seen, info.revision) == (1, last_revision + 1)
        assert [checkpoint.events_seen for checkpoint in model.checkpoints()] == ([1] if discard else [1, 2])
    with h5py.File(tmp_path / "export.h5") as file:
        assert_close(file["W"][1:, 1:], np.full((1000, 1000), 1e-4))


def test_unsaved_changes_over_the_memory_budget_are_dropped_only_by_discard(start_server, tmp_path):
    with start_server() as (server, client):
        model = client.create("m", eta=1e-4, eta_d=0, dtype="float64")
        model.checkpoint("empty")
        model.learn([LARGE_EVENT])
        with server.registry.loaders["m"].reservation.lock:
            server.registry.loaders["m"].unload(save=False)
    with start_server(memory=SMALL_BUDGET_BYTES) as (server, client):
        model = client.model("m")
        with pytest.raises(lexome.ExhaustedError, match="memory"):
            model.export(tmp_path / "export.h5")
        with pytest.raises(lexome.ExhaustedError, match="memory"):
            model.restore("empty")
        request = IdempotencyKey("producer", 1)
        info = server.registry.restore_checkpoint("m", "empty", True, request)
        assert info.events_seen == 0
    with start_server() as (server, _):
        assert server.registry.restore_checkpoint("m", "empty", True, request).revision == info.revision


def test_loading_reports_progress(start_server, history_directory):
    with start_server() as (server, client):
        assert server.registry.get_progress_step_count("m") == 0
        client.model("m").info()
        assert server.registry.get_progress_step_count("m") > 0


@pytest.mark.parametrize("error_type", [CallCancelledError, DeadlineExceededError])
def test_the_import_process_is_killed_on_a_cancellation_or_timeout(start_server, monkeypatch, error_type):
    children = []
    reserved_bytes = []

    def start_child(*args, popen=subprocess.Popen, **kwargs):
        reserved_bytes.append(server.registry.budget.get_used_bytes())
        children.append(popen(*args, **kwargs))
        return children[-1]

    with start_server() as (server, client):
        monkeypatch.setattr(subprocess, "Popen", start_child)
        monkeypatch.setattr(sandbox, "_BASE_TIMEOUT_SECONDS", 0)
        monkeypatch.setattr(sandbox, "MIN_BYTES_PER_SECOND", float("inf"))
        should_cancel = error_type is CallCancelledError
        with bind_cancellation_check(lambda: should_cancel and bool(children)), pytest.raises(error_type):
            server.registry.import_file("m", os.mkfifo, {}, IdempotencyKey())  # the child blocks in opening the FIFO
        assert children[0].returncode < 0
        assert reserved_bytes == [sandbox.INTERPRETER_BYTES]
        assert (client.models(), server.registry.budget.get_used_bytes()) == ([], 0)
