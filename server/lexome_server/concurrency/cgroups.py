"""The resource limits of this process's Linux control groups, version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path


def read_memory_limits(root: Path = Path("/")) -> list[int]:
    """Return every limit in bytes above which the kernel throttles or kills this process."""
    values = [
        _read_fields(directory / name)[0]
        for directory in _iter_cgroup_directories(root, "memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
    ]
    return [int(value) for value in values if value.isdecimal()]


def read_cpu_quotas(root: Path = Path("/")) -> list[float]:
    """Return every CPU quota on this process, in cores."""
    quotas = []
    for directory in _iter_cgroup_directories(root, "cpu"):
        version_1_fields = _read_fields(directory / "cpu.cfs_quota_us") + _read_fields(directory / "cpu.cfs_period_us")
        for fields in (version_1_fields, _read_fields(directory / "cpu.max")):
            if fields[0].isdecimal():  # "max" and "-1" mean no quota
                quotas.append(int(fields[0]) / int(fields[1]))
    return quotas


def _iter_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield the process's groups and their ancestors. In a container, only the topmost directory may exist."""
    membership_path = root / "proc/self/cgroup"
    if not membership_path.exists():
        return
    for line in membership_path.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(group_name.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor


def _read_fields(path: Path) -> list[str]:
    """Return the whitespace-separated fields of a limit file. A missing file sets no limit."""
    return path.read_text().split() if path.exists() else ["max"]
