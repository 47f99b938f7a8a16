"""Memory limits and CPU quotas of control groups."""

import numba
import pytest

from lexome_server.concurrency.parallel import get_thread_count
from lexome_server.registry.system_memory import compute_default_budget


def write_cgroup_files(root, membership, limit_files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limit_files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("membership", "limit_files"),
    [
        ("0::/job/step", {"job/memory.max": "1000000000", "job/step/memory.max": "max"}),
        ("0::/job", {"job/memory.max": "max", "job/memory.high": "1000000000"}),
        ("0::/job", {"job/memory.max": "1000000000", "job/memory.high": "2000000000"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "1000000000"}),
        ("4:memory:/docker/not-mounted", {"memory/memory.limit_in_bytes": "1000000000"}),
    ],
)
def test_default_budget_uses_lowest_memory_limit(tmp_path, membership, limit_files):
    write_cgroup_files(tmp_path, membership, limit_files)
    assert compute_default_budget(tmp_path) == 550 * 10**6


@pytest.mark.parametrize(
    ("membership", "limit_files", "expected_count"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "3200000 100000"}, 16),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "50000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cpu_quota_limits_thread_count(tmp_path, monkeypatch, membership, limit_files, expected_count):
    write_cgroup_files(tmp_path, membership, limit_files)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 16)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert get_thread_count(tmp_path) == expected_count
    monkeypatch.setenv("NUMBA_NUM_THREADS", "16")
    assert get_thread_count(tmp_path) == 16
