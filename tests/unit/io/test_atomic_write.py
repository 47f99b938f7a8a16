"""Every file that the client replaces keeps its permissions, is durable, and survives a failed write."""

import errno
import gzip
import os
import stat
import struct
import sys
import threading
import uuid
from pathlib import Path

import pytest

import lexome
from lexome.cli.options.figure import create_figure_saver

EVENTS = [(["a"], ["A"])]
EVENT_FILE = b"cues\toutcomes\na\tA\n"
ACL_ATTRIBUTE = "system.posix_acl_access"

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can assign any owner and group")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def patch_on_current_thread(monkeypatch, owner, function_name, replacement):
    """Replace a function without affecting the server, which runs on other threads of this process."""
    original = getattr(owner, function_name)
    thread = threading.current_thread()

    def call_function(*arguments):
        return (replacement if threading.current_thread() is thread else original)(*arguments)

    monkeypatch.setattr(owner, function_name, call_function)


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def existing_path(tmp_path):
    path = tmp_path / "output.svg"
    path.write_bytes(b"previous")
    return path


@pytest.fixture(params=["events", "export", "figure"])
def write_output(request):
    """Each of the client's functions that write a file, as a function of the path."""
    if request.param == "export":
        return request.getfixturevalue("client").create(f"export-{uuid.uuid4().hex}").export
    if request.param == "figure":
        from matplotlib.figure import Figure

        return lambda path: create_figure_saver(path)(Figure())
    return lambda path: lexome.write(EVENTS, path)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400], ids=oct)
def test_replaced_file_keeps_mode(write_output, existing_path, mode):
    existing_path.chmod(mode)
    write_output(existing_path)
    assert existing_path.read_bytes() != b"previous"
    assert get_mode(existing_path) == mode


def test_new_file_follows_umask(write_output, tmp_path):
    os.umask(0o027)
    write_output(tmp_path / "new.svg")
    assert get_mode(tmp_path / "new.svg") == 0o640


def test_temporary_file_is_private_during_write(existing_path):
    existing_path.chmod(0o600)
    modes = []

    def iter_events():
        modes.extend(map(get_mode, existing_path.parent.iterdir()))
        yield from EVENTS

    lexome.write(iter_events(), existing_path)
    assert modes == [0o600, 0o600]


@requires_root
def test_replaced_file_keeps_owner_and_group(existing_path):
    os.chown(existing_path, 1234, 5678)
    lexome.write(EVENTS, existing_path)
    assert (existing_path.stat().st_uid, existing_path.stat().st_gid) == (1234, 5678)


@requires_root
def test_group_permissions_are_dropped_if_group_cannot_be_kept(existing_path, monkeypatch):
    def deny_chown(*arguments):
        raise PermissionError

    os.chown(existing_path, -1, 5678)
    existing_path.chmod(0o660)
    monkeypatch.setattr(os, "fchown", deny_chown)
    lexome.write(EVENTS, existing_path)
    assert get_mode(existing_path) == 0o600


@pytest.mark.skipif(sys.platform != "linux", reason="POSIX ACLs are extended attributes only on Linux")
def test_replaced_file_keeps_acl(existing_path):
    # Version 2, then (tag, permissions, id) for: user::rw-, user:1234:r--, group::---, mask::r--, other::---
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(existing_path, ACL_ATTRIBUTE, acl)
    except OSError as error:
        pytest.skip(f"the file system does not support ACLs: {error}")
    lexome.write(EVENTS, existing_path)
    assert os.getxattr(existing_path, ACL_ATTRIBUTE) == acl


def test_symlink_stays_and_its_name_selects_compression(existing_path, tmp_path):
    existing_path.chmod(0o600)
    link_path = tmp_path / "link.tab.gz"
    link_path.symlink_to(existing_path)
    lexome.write(EVENTS, link_path)
    assert link_path.is_symlink()
    assert gzip.decompress(existing_path.read_bytes()) == EVENT_FILE
    assert get_mode(existing_path) == 0o600


def test_symlink_loop_and_directory_are_rejected(tmp_path):
    link_path = tmp_path / "loop"
    link_path.symlink_to(link_path)
    for path in link_path, tmp_path:
        with pytest.raises(lexome.InvalidInputError, match="cannot write"):
            lexome.write(EVENTS, path)
    assert list(tmp_path.iterdir()) == [link_path]


def test_file_name_of_maximum_length(tmp_path):
    path = tmp_path / ("a" * 251 + ".tab")
    lexome.write(EVENTS, path)
    assert path.read_bytes() == EVENT_FILE


def test_file_is_synced_before_rename_and_directory_after(write_output, existing_path, monkeypatch):
    real_fsync = os.fsync
    syncs = []

    def record_fsync(descriptor):
        syncs.append((os.fstat(descriptor).st_ino, existing_path.read_bytes() != b"previous"))
        real_fsync(descriptor)

    patch_on_current_thread(monkeypatch, os, "fsync", record_fsync)
    write_output(existing_path)
    assert syncs == [(existing_path.stat().st_ino, False), (existing_path.parent.stat().st_ino, True)]


@pytest.mark.parametrize(("owner", "function_name"), [(os, "fchmod"), (os, "fsync"), (Path, "replace")])
def test_failed_write_keeps_previous_file(write_output, existing_path, monkeypatch, owner, function_name):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch_on_current_thread(monkeypatch, owner, function_name, raise_disk_full)
    with pytest.raises(lexome.InvalidInputError, match=r"cannot write .*output\.svg: No space left"):
        write_output(existing_path)
    assert existing_path.read_bytes() == b"previous"
    assert list(existing_path.parent.iterdir()) == [existing_path]
