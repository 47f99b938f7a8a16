"""Deletion of the server's temporary forks."""

import errno

from structlog.testing import capture_logs

from lexome_server.registry import model_registry
from lexome_server.storage.data_directory import ModelDirectory
from processes import wait_until


def test_failed_delete_of_a_temporary_fork_is_logged_and_retried(start_server, monkeypatch):
    errors = [OSError(errno.EIO, "the disk failed") for _ in range(2)]
    delete_model = ModelDirectory.delete_model

    def fail_twice(directory):
        if errors:
            raise errors.pop()
        delete_model(directory)

    monkeypatch.setattr(ModelDirectory, "delete_model", fail_twice)
    monkeypatch.setattr(model_registry, "_DELETE_RETRY_SECONDS", 0.01)
    with start_server() as (server, client), capture_logs() as log_entries:
        client.create("parent")
        with server.registry.create_temporary_fork("parent") as fork_name:
            assert fork_name in server.registry.data_directory.list_model_names()
        wait_until(lambda: server.registry.data_directory.list_model_names() == ["parent"])
    failures = [entry for entry in log_entries if entry["event"].startswith("cannot delete a temporary fork")]
    assert [(entry["model"], "the disk failed" in entry["problem"]) for entry in failures] == [(fork_name, True)] * 2
