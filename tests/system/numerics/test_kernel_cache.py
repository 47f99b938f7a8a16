"""The cache of compiled kernels in a read-only installation, and after an upgrade in place."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import lexome_server

CALLEE_SOURCE = """
from lexome_server.numerics.jit import kernel

@kernel
def get_factor():
    return {factor}
"""
CALLER_SOURCE = """
from lexome_server.learners.callee import get_factor
from lexome_server.numerics.jit import kernel

@kernel
def scale_value(value):
    return get_factor() * value
"""
CALL_SCRIPT = """
from lexome_server.learners.caller import scale_value

print(scale_value(7), len(scale_value.stats.cache_hits))
"""


class KernelRun(NamedTuple):
    result: int
    is_cached: bool


@pytest.fixture
def learners_directory(tmp_path):
    """The directory `learners` in a copy of the server package, with a kernel that calls one in another file."""
    package_directory = Path(lexome_server.__file__).parent
    package_copy = tmp_path / package_directory.name
    shutil.copytree(package_directory, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
    (package_copy / "learners/callee.py").write_text(CALLEE_SOURCE.format(factor=2))
    (package_copy / "learners/caller.py").write_text(CALLER_SOURCE)
    return package_copy / "learners"


@pytest.fixture
def run_kernel_twice(tmp_path):
    """A function that calls the kernel in two successive processes, with the given environment variables."""

    def run_kernel(environment_variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
        environment |= {"HOME": tmp_path / "home"} | environment_variables
        # Without -B, cached bytecode would hide an edit that keeps the file's size and is made within a second.
        command = [sys.executable, "-B", "-c", CALL_SCRIPT]
        result, cache_hit_count = map(int, subprocess.check_output(command, cwd=tmp_path, env=environment).split())
        return KernelRun(result, is_cached=cache_hit_count > 0)

    return lambda **environment_variables: [run_kernel(environment_variables) for _ in range(2)]


def test_kernels_run_without_a_writable_cache_directory(learners_directory, run_kernel_twice, tmp_path):
    # Unlike permissions, a regular file at a directory's path also stops root from writing there.
    (learners_directory / "__pycache__").touch()
    (tmp_path / "home").touch()
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    assert run_kernel_twice(TMPDIR=temporary_directory) == [KernelRun(14, is_cached=False)] * 2
    assert not list(temporary_directory.iterdir())
    runs = run_kernel_twice(NUMBA_CACHE_DIR=tmp_path / "cache")
    assert runs == [KernelRun(14, is_cached=False), KernelRun(14, is_cached=True)]


def test_changed_callee_invalidates_and_deletes_cached_kernels(learners_directory, run_kernel_twice):
    assert run_kernel_twice() == [KernelRun(14, is_cached=False), KernelRun(14, is_cached=True)]
    old_cache_files = set(learners_directory.rglob("*.nb[ci]"))
    assert old_cache_files
    (learners_directory / "callee.py").write_text(CALLEE_SOURCE.format(factor=3))
    assert run_kernel_twice() == [KernelRun(21, is_cached=False), KernelRun(21, is_cached=True)]
    assert not any(path.exists() for path in old_cache_files)
