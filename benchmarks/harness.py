"""Code that the benchmarks share: a server process, timers, memory readings and the Markdown report."""

import argparse
import json
import platform
import re
import subprocess
import sys
import threading
import time
import uuid
from collections import deque
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import threadpoolctl

import lexome


class RunningServer(NamedTuple):
    client: lexome.Client  # connected over TCP
    address: str
    pid: int
    metrics_port: int | None


@contextmanager
def start_server(data_directory, *flags):
    """Run `lexome serve` with `flags` on a free loopback port, and yield a `RunningServer`."""
    command = [sys.executable, "-m", "lexome", "serve", "--data", data_directory, "--listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            record = _wait_for_serving_record(process.stderr)
            threading.Thread(target=_forward_errors, args=(process.stderr,), daemon=True).start()
            with lexome.connect(record["address"]) as client:
                yield RunningServer(client, record["address"], process.pid, record.get("metrics_port"))
        finally:
            process.terminate()
            process.wait()


def _wait_for_serving_record(log_lines):
    line = "no output"
    for line in log_lines:
        if '"serving"' in line:
            return json.loads(line)
    sys.exit(f"The server failed to start: {line}")


def _forward_errors(log_lines):
    sys.stderr.writelines(line for line in log_lines if '"level": "info"' not in line)


def generate_model_name():
    return f"model-{uuid.uuid4().hex}"


def consume_iterable(iterable):
    deque(iterable, maxlen=0)


def time_call(function, *args, **kwargs):
    """Return the duration of `function(*args, **kwargs)` in seconds."""
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


async def time_awaitable(create_awaitable):
    """Return the duration of `await create_awaitable()` in seconds."""
    start_time = time.perf_counter()
    await create_awaitable()
    return time.perf_counter() - start_time


def time_median(function, repeat_count):
    """Return the median duration of `repeat_count` calls of `function`, in seconds."""
    return np.median([time_call(function) for _ in range(repeat_count)])


def create_parser(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def parse_case_filter(description):
    """Parse `--only`, and return a predicate `is_selected(group, name="")` for the cases of a benchmark."""
    parser = create_parser(description)
    parser.add_argument("--only", nargs="+", default=[""], help="regular expressions to search for in 'group: name'")
    patterns = parser.parse_args().only

    def is_selected(group, name=""):
        return any(re.search(pattern, f"{group}: {name}", re.IGNORECASE) for pattern in patterns)

    return is_selected


def wait_until_idle(pid):
    """Wait until the process uses at most 3% of a core for 5 s, which exceeds the server's maintenance delay."""
    while psutil.Process(pid).cpu_percent(5) > 3:
        pass


def get_peak_memory_bytes(pid):
    """Return the peak resident set size of a process. Linux only."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@cache
def measure_matmul_flops():
    """Return the floating-point operations per second of a large float32 matrix product."""
    matrix = np.ones((4096, 4096), np.float32)
    return 2 * 4096**3 / min(time_call(np.matmul, matrix, matrix) for _ in range(5))


def _get_processor_name():
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    return match[1] if match else platform.processor()


def print_report_header():
    """Print a description of the machine, and the header of the table that `print_row` continues."""
    libraries = threadpoolctl.threadpool_info()
    blas_kernels = {library["architecture"] for library in libraries if library["user_api"] == "blas"}
    print(
        f"{_get_processor_name()}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"BLAS kernels {', '.join(blas_kernels)}, {measure_matmul_flops() / 1e9:.0f} GFLOP/s in float32\n"
    )
    print("| Operation | Lexome | Baseline | Ratio |\n|---|---|---|---|")


def print_row(title, lexome_text, baseline_text, ratio):
    decimal_count = 2 if ratio < 5 else 1 if ratio < 50 else 0
    print(f"| {title} | {lexome_text} | {baseline_text} | {ratio:.{decimal_count}f}× |", flush=True)
