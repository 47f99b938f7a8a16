"""A `history-R` directory: the snapshots and the event log that recovery reads."""

import re
from pathlib import Path

from lexome_server.storage import event_log
from lexome_server.storage.filesystem import Disk, list_directory, list_names

HISTORY_NAME_PATTERN = re.compile("history-[0-9]+")


class History:
    """The files of a model since its creation or last restore, which happened at `first_revision`."""

    def __init__(self, path: Path, disk: Disk) -> None:
        self.path = path
        self.first_revision = int(path.name.removeprefix("history-"))
        self.log_path = path / "log.db"
        self._disk = disk

    def get_snapshot_path(self, revision: int) -> Path:
        return self.path / f"{revision}.h5"

    def get_solution_path(self, revision: int) -> Path:
        return self.path / f"solved-{revision}.h5"

    def list_snapshot_revisions(self) -> list[int]:
        """Return the revisions that have a snapshot file, latest first."""
        return self._list_revisions(prefix="")

    def sync_directories(self) -> None:
        """Make the names of all its files durable. A process that was killed may have left them unsynced."""
        self._disk.sync_parents(self.log_path)

    def remove_snapshots_before(self, first_kept_revision: int, valid_revision: int) -> None:
        """Delete the older snapshots, and the solved scores that only a replay from them would read.

        Args:
            first_kept_revision: The revision of the oldest snapshot to keep.
            valid_revision: The revision of a kept snapshot that was just written or verified.
        """
        paths = [
            self.get_snapshot_path(revision)
            for revision in reversed(self.list_snapshot_revisions())
            if revision < first_kept_revision
        ]
        solved_revisions = self._list_revisions(prefix="solved-")
        paths += [self.get_solution_path(revision) for revision in solved_revisions if revision <= first_kept_revision]
        self._disk.remove_superseded(paths, replacement=self.get_snapshot_path(valid_revision))

    def quarantine_snapshots(self, corrupt_revisions: list[int], valid_revision: int) -> None:
        """Rename the corrupt snapshots, once the verified snapshot at `valid_revision` is durable."""
        self._disk.quarantine(
            list(map(self.get_snapshot_path, corrupt_revisions)), replacement=self.get_snapshot_path(valid_revision)
        )

    def replace_corrupt_log(self, valid_revision: int) -> None:
        """Quarantine a log whose records are all in the snapshot at `valid_revision`, and create an empty one."""
        with self._disk.create_temp_path() as empty_log_path:
            event_log.write_database(empty_log_path, [])
            self.remove_snapshots_before(valid_revision, valid_revision)
            # `log.db` is renamed first: without it, an interrupted replacement is detected as corruption and repeated.
            log_paths = sorted(list_directory(self.path, prefix=self.log_path.name))
            self._disk.quarantine(log_paths, replacement=self.get_snapshot_path(valid_revision))
            self._disk.commit_atomically(empty_log_path, self.log_path)

    def _list_revisions(self, prefix: str) -> list[int]:
        matches = (re.fullmatch(rf"{prefix}([0-9]+)\.h5", name) for name in list_names(self.path))
        return sorted((int(match[1]) for match in matches if match), reverse=True)
