"""Measure time and memory on unusual workloads at two sizes, and with many clients or models. Lower is better.

python benchmarks/workload_shapes.py [--only streams memory clients models "memory: 20 outcomes"]

The memory measurements require Linux.
"""

import asyncio
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

import lexome
import lexome.aio
from harness import (
    consume_iterable,
    generate_model_name,
    get_peak_memory_bytes,
    parse_case_filter,
    print_report_header,
    print_row,
    start_server,
    time_awaitable,
    time_call,
)
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub
from lower_bounds import IoBounds, LowerBound, WorkloadCost, print_bound_row
from synthetic_data import WORKLOADS, build_requests, generate_events

SPAWN_CONTEXT = multiprocessing.get_context("spawn")  # gRPC does not support fork
SMALL_WORKLOAD = WORKLOADS["20 outcomes"].with_event_count(100)
BYTES_PER_LABEL = 100  # a short string and its hash table entry
SIZE_FACTOR = 10


class Timing(NamedTuple):
    seconds: float
    bound: LowerBound

    @property
    def ratio(self):
        return self.seconds / self.bound.seconds


class ResourceUsage(NamedTuple):
    thread_count: float
    file_count: float
    resident_bytes: float


def benchmark_stream(workload_name, server, io_bounds):
    """Print the timings at SIZE_FACTOR times the workload's size, and how their ratios to the bounds grew."""
    workload = WORKLOADS[workload_name]
    small_timings = time_operations(workload, server, io_bounds)
    large_timings = time_operations(workload.with_event_count(SIZE_FACTOR * workload.event_count), server, io_bounds)
    for operation, timing in large_timings.items():
        growth = timing.ratio / small_timings[operation].ratio
        title = f"{workload_name}: {operation} ({growth:.1f} times the ratio at 1/{SIZE_FACTOR} of the size)"
        print_bound_row(title, timing.seconds, timing.bound)


async def time_async_learn(address, model_name, events):
    async with lexome.aio.connect(address) as client:
        model = await client.model(model_name)
        return await time_awaitable(lambda: model.learn(events, progress=False))


def time_operations(workload, server, io_bounds):
    """Return a `Timing` for each operation on `workload`, with new models."""
    events = list(generate_events(workload))
    inputs = [cues for cues, _ in events]
    models = {interface: server.client.create(interface, eta=1e-4) for interface in ("sync", "asyncio", "grpc")}
    model = models["sync"]
    requests = build_requests(pb.LearnRequest(model="grpc"), events)
    stub = LexomeStub(io_bounds.channel)
    cost = WorkloadCost(events)
    learning_bound = cost.estimate_bound(cost.learning_flop_count)
    scoring_bound = cost.estimate_bound(cost.scoring_flop_count)
    timings = {
        "learn": Timing(time_call(model.learn, events, progress=False), learning_bound),
        "learn, asyncio": Timing(asyncio.run(time_async_learn(server.address, "asyncio", events)), learning_bound),
        "learn, gRPC": Timing(time_call(lambda: list(stub.Learn(iter(requests)))), learning_bound),
        "classify_many": Timing(time_call(consume_iterable, model.classify_many(inputs)), scoring_bound),
        "evaluate": Timing(time_call(model.evaluate, events, progress=False), scoring_bound),
    }
    checkpoint_seconds = time_call(model.checkpoint, "saved")
    [checkpoint] = model.checkpoints()
    timings["checkpoint"] = Timing(checkpoint_seconds, io_bounds.empty_call + io_bounds.measure_write(checkpoint.size))
    weight_bytes = 4 * cost.cue_count * cost.outcome_count
    timings["weights"] = Timing(time_call(model.weights), io_bounds.estimate_transfer(weight_bytes))
    for name in models:
        server.client.delete(name)
    return timings


def benchmark_memory(workload_name):
    """Print the peak memory of `measure_client_memory`'s operations, above that of the idle processes.

    Each size uses new processes, because freed memory is not returned to the operating system.
    """
    workload = WORKLOADS[workload_name]
    for event_count in workload.event_count, SIZE_FACTOR * workload.event_count:
        with tempfile.TemporaryDirectory() as data_directory, start_server(data_directory) as server:
            idle_bytes = get_peak_memory_bytes(server.pid)
            with ProcessPoolExecutor(1, SPAWN_CONTEXT) as pool:
                future = pool.submit(measure_client_memory, server.address, workload.with_event_count(event_count))
                client_bytes = future.result()
            info = server.client.model("memory").info()
            server_bytes = get_peak_memory_bytes(server.pid) - idle_bytes
        has_v_matrix = info.outcome_count >= 2 * info.cue_count
        column_count = info.outcome_count + info.cue_count * (2 if has_v_matrix else 1)
        min_bytes = 4 * info.outcome_count * column_count + BYTES_PER_LABEL * (info.outcome_count + info.cue_count)
        print_row(
            f"{workload_name}: memory for {event_count:,} events",
            f"server {idle_bytes / 1e6:.0f} + {server_bytes / 1e6:.0f} MB, client + {client_bytes / 1e6:.0f} MB",
            f"the idle server, matrices and labels: {idle_bytes / 1e6:.0f} + {min_bytes / 1e6:.1f} MB",
            (idle_bytes + server_bytes) / (idle_bytes + min_bytes),
        )


def measure_client_memory(address, workload):
    """Learn, classify and evaluate a generator, save and restore, and return the growth of this process's peak."""
    with lexome.connect(address) as client:
        model = client.create("memory", eta=1e-4)
        idle_bytes = get_peak_memory_bytes(os.getpid())
        model.learn(generate_events(workload), progress=False)
        consume_iterable(model.classify_many(cues for cues, _ in generate_events(workload)))
        model.evaluate(generate_events(workload), progress=False)
        model.checkpoint("saved")
        model.learn(generate_events(workload.with_event_count(1)))
        model.restore("saved", discard=True)
        return get_peak_memory_bytes(os.getpid()) - idle_bytes


def benchmark_concurrent_clients(server, io_bounds, client_count=32):
    events = list(generate_events(SMALL_WORKLOAD))
    server.client.create("shared").learn(events)
    start_barrier = SPAWN_CONTEXT.Barrier(client_count + 1)
    end_times = SPAWN_CONTEXT.SimpleQueue()
    for _ in range(client_count):
        SPAWN_CONTEXT.Process(target=run_client, args=(server.address, events, start_barrier, end_times)).start()
    start_barrier.wait()
    start_time = time.monotonic()
    end_time = max(end_times.get() for _ in range(client_count))
    print_bound_row(
        f"{client_count} clients, each learning one event and classifying it",
        (end_time - start_time) / (client_count * len(events)),
        LowerBound(2 * io_bounds.empty_call.seconds, "two empty calls"),
    )


def run_client(address, events, start_barrier, end_times):
    with lexome.connect(address) as client:
        model = client.model("shared")
        start_barrier.wait()
        for cues, outcomes in events:
            model.learn([(cues, outcomes)], progress=False)
            model.classify(cues)
        end_times.put(time.monotonic())


def benchmark_many_models(model_count=200):
    title = f"{model_count} small models"
    with tempfile.TemporaryDirectory() as directory:
        data_directory = Path(directory, "data")
        with start_server(data_directory) as server:
            benchmark_model_operations(title, server, IoBounds(directory, server.address), model_count)
        start_seconds = time_server_start(data_directory)
        bound = LowerBound(time_server_start(Path(directory, "empty")), "without models")
        print_bound_row(f"{title}: server start", start_seconds, bound)


def benchmark_model_operations(title, server, io_bounds, model_count):
    def time_operation(operation, function, arguments, bound=io_bounds.durable_call):
        start_time = time.perf_counter()
        results = list(map(function, arguments))
        print_bound_row(f"{title}: {operation}", (time.perf_counter() - start_time) / model_count, bound)
        return results

    events = list(generate_events(SMALL_WORKLOAD))
    cues, _ = events[0]
    process = psutil.Process(server.pid)
    initial_usage = get_resource_usage(process)
    models = time_operation("create", server.client.create, [generate_model_name() for _ in range(model_count)])
    time_operation(f"learn {len(events)} events", lambda model: model.learn(events), models)
    time_operation("classify", lambda model: model.classify(cues), models, io_bounds.empty_call)
    print_idle_usage(title, process, initial_usage, model_count)
    time_operation("checkpoint", lambda model: model.checkpoint("saved"), models)
    time_operation("restore", lambda model: model.restore("saved"), models)
    forks = time_operation("fork", lambda model: model.fork(generate_model_name()), models)
    time_operation("delete", lambda model: model.delete(), forks)


def get_resource_usage(process):
    return ResourceUsage(process.num_threads(), process.num_fds(), process.memory_info().rss)


def print_idle_usage(title, process, initial_usage, model_count):
    pairs = zip(get_resource_usage(process), initial_usage, strict=True)
    per_model = ResourceUsage(*((current - initial) / model_count for current, initial in pairs))
    cpu_percent = process.cpu_percent(2)
    outcome_count = SMALL_WORKLOAD.outcomes.vocabulary_size
    min_bytes = (4 * outcome_count + BYTES_PER_LABEL) * (SMALL_WORKLOAD.cues.vocabulary_size + outcome_count)
    print_row(
        f"{title}: per idle model",
        f"{per_model.thread_count:.1f} threads, {per_model.file_count:.1f} files and "
        f"{per_model.resident_bytes / 1e3:.0f} kB; {cpu_percent:.0f}% of a core in total",
        f"matrices and labels: {min_bytes / 1e3:.0f} kB",
        per_model.resident_bytes / min_bytes,
    )


def time_server_start(data_directory):
    start_time = time.perf_counter()
    with start_server(data_directory):
        return time.perf_counter() - start_time


def main():
    is_selected = parse_case_filter(__doc__)
    print_report_header()
    with tempfile.TemporaryDirectory() as directory, start_server(Path(directory, "data")) as server:
        io_bounds = IoBounds(directory, server.address)
        server.client.create("warmup").weights()  # imports xarray
        for workload_name in WORKLOADS:
            if is_selected("streams", workload_name):
                benchmark_stream(workload_name, server, io_bounds)
        if is_selected("clients"):
            benchmark_concurrent_clients(server, io_bounds)
    for workload_name in WORKLOADS:
        if is_selected("memory", workload_name):
            benchmark_memory(workload_name)
    if is_selected("models"):
        benchmark_many_models()


if __name__ == "__main__":
    main()
