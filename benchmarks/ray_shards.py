"""Compare two single-threaded Ray shards with the local engine on two threads, and fit a cost model to their traffic.

PYTHONPATH=tests/support tests/isolate python benchmarks/ray_shards.py CORPUS
"""

import math
import os
import tempfile
import urllib.request
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import threadpoolctl
from prometheus_client.parser import text_string_to_metric_families

import lexome
from harness import (
    create_parser,
    get_peak_memory_bytes,
    measure_matmul_flops,
    print_report_header,
    print_row,
    start_server,
    time_call,
)
from lexome_server.backends.ray.backend import RAY_TUNING
from ray_nodes import LocalRayNodes

UPDATE_EVENT_COUNT = RAY_TUNING.max_update_rank  # the engine applies a low-rank update to D after this many events
TIMED_UPDATE_COUNT = 6
INITIAL_EVENT_COUNTS = [100_000, 40_000]  # these are learned with W alone, and determine the model's size
STAGING_BYTES = 2.3e6  # between the server and one shard, for UPDATE_EVENT_COUNT events
NETWORK_BYTES_PER_SECOND = 1.25e9  # 10 Gbit/s, for the projections
# Values of the metric label `phase`.
MATMUL_PHASES = ["weigh_panel", "fold_panel"]
ALL_GATHER_PHASES = ["take_a", "take_g"]


class UpdateCost(NamedTuple):
    """The predicted cost of learning UPDATE_EVENT_COUNT events."""

    compute_seconds: float
    round_count: int
    transferred_bytes: float
    total_seconds: float


@dataclass(frozen=True)
class CostModel:
    flops_per_core: float
    column_seconds: float  # for one core to apply one event to one outcome's column
    round_trip_seconds: float
    bytes_per_second: float  # into one shard

    def predict_update_cost(self, outcome_count, cue_count, shard_count, cores_per_shard):
        panel_width = RAY_TUNING.panel_width
        panels_per_shard = math.ceil(math.ceil(outcome_count / panel_width) / shard_count)
        # The columns of the shard that has the most.
        column_count = min(
            panels_per_shard * panel_width,
            outcome_count - (shard_count - 1) * (panels_per_shard - 1) * panel_width,
        )
        seconds_per_column = (2 * outcome_count + 4 * cue_count) / self.flops_per_core + self.column_seconds
        compute_seconds = UPDATE_EVENT_COUNT * column_count * seconds_per_column / cores_per_shard
        round_count = 2 * panels_per_shard + 10
        gathered_bytes = 4 * UPDATE_EVENT_COUNT * (shard_count - 1) * (outcome_count / shard_count + cue_count)
        transfer_seconds = (gathered_bytes + shard_count * STAGING_BYTES) / self.bytes_per_second
        return UpdateCost(
            compute_seconds=compute_seconds,
            round_count=round_count,
            transferred_bytes=shard_count * (gathered_bytes + STAGING_BYTES),
            total_seconds=compute_seconds + round_count * self.round_trip_seconds + transfer_seconds,
        )


class RunResult(NamedTuple):
    info: lexome.Info
    seconds: dict  # by operation; "update" is the mean for UPDATE_EVENT_COUNT events
    traffic: dict  # the mean for UPDATE_EVENT_COUNT events, by phase and then by metric
    peak_bytes: list  # of the server, and then of each actor


def scrape_shard_metrics(server):
    """Return the values of the lexome_shard_* metrics, by phase and then by the rest of the metric's name."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{server.metrics_port}") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    values = defaultdict(lambda: defaultdict(float))
    for family in families:
        if family.name.startswith("lexome_shard_"):
            for sample in family.samples:
                values[sample.labels["phase"]][family.name.removeprefix("lexome_shard_")] = sample.value
    return values


def measure_updates(server, model, events):
    """Learn `events`, and return the mean seconds and traffic of its TIMED_UPDATE_COUNT update periods."""
    initial_totals = scrape_shard_metrics(server)
    seconds = time_call(model.learn, events, progress=False)
    traffic = {
        phase: {name: (value - initial_totals[phase][name]) / TIMED_UPDATE_COUNT for name, value in totals.items()}
        for phase, totals in scrape_shard_metrics(server).items()
        if totals != initial_totals[phase]
    }
    return seconds / TIMED_UPDATE_COUNT, traffic


def run_workload(events, initial_event_count, nodes=None):
    """Learn `initial_event_count` events with W alone, and then time option 2, on the Ray `nodes` or locally."""
    flags = ["--metrics", "127.0.0.1:0", "--checkpoint-every", "1e9"]
    if nodes:
        flags += ["--ray", nodes.address]
    with tempfile.TemporaryDirectory() as data_directory, start_server(data_directory, *flags) as server:
        model = server.client.create("sharded", eta_d=0)
        seconds = {"W alone": time_call(model.learn, events[:initial_event_count], progress=False)}
        model.configure(eta_d=0.001)
        # The timed events start and end 40 events after a low-rank update.
        start = initial_event_count + UPDATE_EVENT_COUNT + 40
        model.learn(events[initial_event_count:start], progress=False)
        timed_events = events[start : start + TIMED_UPDATE_COUNT * UPDATE_EVENT_COUNT]
        seconds["update"], traffic = measure_updates(server, model, timed_events)
        model.checkpoint("first")
        seconds["query"] = np.median([time_call(model.classify, cues) for cues, _ in events[:300]])
        model.learn(events[:1], progress=False)
        model.checkpoint("second")
        seconds["restore"] = time_call(model.restore, "first")
        model.configure(eta=0.002)
        seconds["checkpoint"] = time_call(model.checkpoint, "second")
        actor_pids = [actor.pid for actor in chain.from_iterable(nodes.find_actor_processes())] if nodes else []
        peak_bytes = [get_peak_memory_bytes(pid) for pid in [server.pid, *actor_pids]]
        return RunResult(model.info(), seconds, traffic, peak_bytes)


def sum_metric(traffic, metric, phases=None):
    """Return the sum of `metric` over `phases`, by default over all."""
    return sum(values[metric] for phase, values in traffic.items() if phases is None or phase in phases)


def sum_bytes(traffic, phases=None):
    return sum_metric(traffic, "server_bytes", phases) + sum_metric(traffic, "direct_bytes", phases)


def sum_transfer_seconds(traffic, phases):
    return sum_metric(traffic, "seconds", phases) - sum_metric(traffic, "working_seconds", phases)


def fit_cost_model(run):
    """Return the `CostModel` that the traffic of a `run` with two shards implies."""
    traffic = run.traffic
    with threadpoolctl.threadpool_limits(1):
        flops_per_core = measure_matmul_flops.__wrapped__()  # the cached value is for two threads
    staging_seconds = sum_metric(traffic, "working_seconds") - sum_metric(traffic, "working_seconds", MATMUL_PHASES)
    round_trip_seconds = sum_transfer_seconds(traffic, MATMUL_PHASES) / sum_metric(traffic, "calls", MATMUL_PHASES)
    gather_seconds = sum_transfer_seconds(traffic, ALL_GATHER_PHASES) - len(ALL_GATHER_PHASES) * round_trip_seconds
    return CostModel(
        flops_per_core=flops_per_core,
        column_seconds=staging_seconds / (UPDATE_EVENT_COUNT * run.info.outcome_count / 2),
        round_trip_seconds=round_trip_seconds,
        bytes_per_second=sum_bytes(traffic, ALL_GATHER_PHASES) / 2 / gather_seconds,
    )


def print_comparison(sharded_run, local_run):
    sharded_throughput = UPDATE_EVENT_COUNT / sharded_run.seconds["update"]
    local_throughput = UPDATE_EVENT_COUNT / local_run.seconds["update"]
    print_row(
        f"Option 2, {sharded_run.info.outcome_count:,} outcomes",
        f"{sharded_throughput:.1f} events/s",
        f"Local: {local_throughput:.1f}",
        sharded_throughput / local_throughput,
    )
    for operation in "W alone", "query", "checkpoint", "restore":
        sharded_seconds = sharded_run.seconds[operation]
        local_seconds = local_run.seconds[operation]
        print_row(operation, f"{sharded_seconds:.3g} s", f"{local_seconds:.3g} s", local_seconds / sharded_seconds)
    peaks = ", ".join(f"{peak_bytes / 1e9:.2f}" for peak_bytes in sharded_run.peak_bytes)
    print(f"| Peak GB: server, actors | {peaks} | {local_run.peak_bytes[0] / 1e9:.2f} | |")


def print_traffic(traffic):
    print("\n| Phase | Rounds | Server MB | Direct MB | Compute, ms | Transfer, ms |\n|---|---|---|---|---|---|")
    for phase, values in traffic.items():
        print(
            f"| {phase} | {values['calls']:.1f} "
            f"| {values['server_bytes'] / 1e6:.2f} | {values['direct_bytes'] / 1e6:.2f} "
            f"| {values['working_seconds'] * 1e3:.0f} | {sum_transfer_seconds(traffic, [phase]) * 1e3:.0f} |"
        )


def print_model_fit(cost_model, runs):
    print(f"\n{cost_model}\n\n| Outcomes | Rounds | MB | Seconds per update |\n|---|---|---|---|")
    for run in runs:
        cost = cost_model.predict_update_cost(
            run.info.outcome_count, run.info.cue_count, shard_count=2, cores_per_shard=1
        )
        print(
            f"| {run.info.outcome_count:,}: predicted / measured "
            f"| {cost.round_count} / {sum_metric(run.traffic, 'calls'):.0f} "
            f"| {cost.transferred_bytes / 1e6:.0f} / {sum_bytes(run.traffic) / 1e6:.0f} "
            f"| {cost.total_seconds:.2f} / {run.seconds['update']:.2f} |"
        )


def print_projections(cost_model, cue_count=10_000):
    print("\n| Projected, 16 cores per shard | GB per shard | Compute, s | GB sent | Events/s |\n|---|---|---|---|---|")
    network_model = replace(cost_model, bytes_per_second=min(cost_model.bytes_per_second, NETWORK_BYTES_PER_SECOND))
    for outcome_count, shard_count in (100_000, 2), (100_000, 4), (100_000, 8), (500_000, 16), (500_000, 32):
        cost = network_model.predict_update_cost(outcome_count, cue_count, shard_count, cores_per_shard=16)
        element_count = replace(RAY_TUNING, shard_count=shard_count).count_elements(
            cue_count, outcome_count, with_d=True, with_v=True
        )
        print(
            f"| {outcome_count:,} on {shard_count} | {4 * element_count / shard_count / 1e9:.0f} "
            f"| {cost.compute_seconds:.1f} | {cost.transferred_bytes / 1e9:.1f} "
            f"| {UPDATE_EVENT_COUNT / cost.total_seconds:.0f} |"
        )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("corpus")
    corpus_path = parser.parse_args().corpus
    event_count = INITIAL_EVENT_COUNTS[0] + (TIMED_UPDATE_COUNT + 2) * UPDATE_EVENT_COUNT
    events = list(islice(lexome.read(corpus_path), event_count))
    os.environ["NUMBA_NUM_THREADS"] = "2"
    with threadpoolctl.threadpool_limits(2):  # importing the engine limits BLAS to one thread
        print_report_header()
    local_run = run_workload(events, INITIAL_EVENT_COUNTS[0])
    with LocalRayNodes(node_memory_bytes=8 * 10**9) as nodes:
        sharded_runs = [run_workload(events, initial_count, nodes) for initial_count in INITIAL_EVENT_COUNTS]
    print_comparison(sharded_runs[0], local_run)
    print_traffic(sharded_runs[0].traffic)
    cost_model = fit_cost_model(sharded_runs[0])
    print_model_fit(cost_model, sharded_runs)
    print_projections(cost_model)


if __name__ == "__main__":
    main()
