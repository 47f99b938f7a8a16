"""The log file of a data directory's embedded servers. Every start appends to it."""

import shutil
from contextlib import suppress
from pathlib import Path

from lexome_protos.server_discovery import open_private_file

MAX_LOG_BYTES = 2**20


def get_log_path(data_directory: Path) -> Path:
    return data_directory / "lexome-server.log"


def rotate_log(data_directory: Path) -> None:
    """If the log exceeds MAX_LOG_BYTES, move its contents to `lexome-server.log.1`, replacing that file.

    It is copied and truncated rather than renamed, because a running server and its child processes keep it open.
    """
    log_path = get_log_path(data_directory)
    with suppress(OSError):  # the server must also run if it cannot write its log
        if log_path.stat().st_size <= MAX_LOG_BYTES:
            return
        with log_path.open("r+b") as log_file:
            try:
                with open(f"{log_path}.1", "wb", opener=open_private_file) as backup_file:
                    shutil.copyfileobj(log_file, backup_file)
            finally:
                log_file.truncate(0)
