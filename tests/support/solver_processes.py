"""Finding the solver subprocesses of a server that runs inside the test process."""

import os

import psutil

from lexome_server.solver import worker


def find_solver_processes():
    processes = psutil.process_iter(["ppid", "cmdline"], ad_value=[])
    return [
        process
        for process in processes
        if process.info["ppid"] == os.getpid() and worker.__name__ in process.info["cmdline"]
    ]
