"""A model of what a file system retains after a power loss, built from a trace.

Only what POSIX guarantees is durable: a file's contents once the file is synced, and a directory entry once its
directory is synced. Any subset of the other changes may persist, in pages of 4 KiB.

An image maps relative paths to bytes, or to None for a directory. Hard links share one `FileContents` object.
"""

import os
import shutil
from dataclasses import dataclass, field

import xxhash

from storage_faults.shim import Call

STATE_CHANGING_CALLS = set(Call) - {Call.OPEN, Call.LIST, Call.STAT, Call.READ, Call.CHMOD}

_PAGE_SIZE = 4096


class FileContents(bytearray):
    """The bytes of one inode. Unlike equal `bytes`, two of these are never the same object."""


@dataclass
class _Change:
    key: int | str  # a file offset or an entry's name
    value: object  # bytes to write, or an entry's inode; None truncates the file or removes the entry
    is_durable: bool = False
    rename_target: "_Change | None" = None  # for the removal of a renamed entry: the creation of the new one
    is_retained: bool = False  # in the image that is being built


@dataclass(eq=False)
class _Inode:
    entries: dict | None = None  # a directory's entries as a running process sees them; None for a file
    changes: list = field(default_factory=list)


class SimulatedFileSystem:
    def __init__(self, initial_image, records):
        """Replay `records` on `initial_image`, all of which is durable."""
        self._root = _Inode({})
        self._changes = []
        inodes = {}
        for path, contents in initial_image.items():
            if contents is None:
                self._set_entry(path, _Inode({}))
                continue
            if id(contents) not in inodes:
                inodes[id(contents)] = _Inode()
                self._add_change(inodes[id(contents)], 0, contents)
            self._set_entry(path, inodes[id(contents)])
        for change in self._changes:
            change.is_durable = True
        for record in records:
            if record.is_successful and record.call in STATE_CHANGING_CALLS:
                self._apply_record(record)

    def build_image(self, should_retain):
        """Return the image with every durable change, and each other one for which `should_retain()` is true."""
        for change in self._changes:
            is_atomic = change.rename_target is not None
            is_selected = change.rename_target.is_retained if is_atomic else should_retain()
            change.is_retained = change.is_durable or is_selected
        return dict(_iter_image_items(self._root, "", {}))

    def _apply_record(self, record):
        inode = self._find_inode(record.path)
        match record.call:
            case Call.MKDIR:
                self._set_entry(record.path, _Inode({}))
            case Call.CREATE if inode is None:
                self._set_entry(record.path, _Inode())
            case _ if inode is None:  # an open file that has no directory entry
                pass
            case Call.CREATE if record.argument & os.O_TRUNC:
                self._add_change(inode, 0, None)
            case Call.TRUNCATE:
                self._add_change(inode, record.argument, None)
            case Call.WRITE:
                start = record.argument
                for page in range(start - start % _PAGE_SIZE, start + len(record.data), _PAGE_SIZE):
                    offset = max(page, start)
                    self._add_change(inode, offset, record.data[offset - start : page + _PAGE_SIZE - start])
            case Call.SYNC:
                for change in inode.changes:
                    change.is_durable = True
            case Call.LINK:
                self._set_entry(record.target, inode)
            case Call.UNLINK:
                self._set_entry(record.path, None)
            case Call.RENAME if self._find_inode(record.target) is not inode:
                creation = self._set_entry(record.target, inode)
                self._set_entry(record.path, None).rename_target = creation

    def _find_inode(self, path):
        inode = self._root
        for name in path.split("/") if path else ():
            inode = inode and inode.entries.get(name)
        return inode

    def _set_entry(self, path, inode):
        parent, _, name = path.rpartition("/")
        directory = self._find_inode(parent)
        directory.entries[name] = inode
        return self._add_change(directory, name, inode)

    def _add_change(self, inode, key, value):
        change = _Change(key, value)
        inode.changes.append(change)
        self._changes.append(change)
        return change


def _iter_image_items(directory, prefix, contents_by_inode):
    entries = {change.key: change.value for change in directory.changes if change.is_retained}
    for name, inode in entries.items():
        if inode is None:
            continue
        if inode.entries is None:
            yield prefix + name, contents_by_inode.setdefault(inode, _build_contents(inode))
        else:
            yield prefix + name, None
            yield from _iter_image_items(inode, f"{prefix}{name}/", contents_by_inode)


def _build_contents(inode):
    contents = FileContents()
    for change in inode.changes:
        if change.is_retained:
            contents.extend(bytes(max(0, change.key - len(contents))))
            if change.value is None:
                del contents[change.key :]
            else:
                contents[change.key : change.key + len(change.value)] = change.value
    return contents


def compute_image_key(image):
    """Return a value that is equal for equivalent images.

    Hidden paths, which are lock files and temporary files with random names and contents, only count by their number.
    """
    visible_paths = [path for path in image if "/." not in path]
    digests = frozenset((path, image[path] is None or xxhash.xxh3_128_digest(image[path])) for path in visible_paths)
    return digests, len(image)


def write_image(image, root):
    """Replace everything under `root` with `image`."""
    for path in root.iterdir():
        shutil.rmtree(path)
    first_paths = {}
    for name, contents in image.items():
        path = root / name
        if contents is None:
            path.mkdir(0o700)
        elif id(contents) in first_paths:
            path.hardlink_to(first_paths[id(contents)])
        else:
            path.write_bytes(contents)
            first_paths[id(contents)] = path


def find_differences(image, root):
    """Return the paths at which `root` differs from `image`, except for SQLite's memory-mapped index files."""
    actual = {str(path.relative_to(root)): None if path.is_dir() else path.read_bytes() for path in root.rglob("*")}
    paths = (path for path in actual.keys() | image.keys() if not path.endswith("-shm"))
    return sorted(path for path in paths if actual.get(path, "missing") != image.get(path, "missing"))
