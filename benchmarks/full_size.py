"""Measure learning and queries at the corpus's full size, against direct BLAS calls on a dense D. Linux only.

python benchmarks/full_size.py CORPUS
"""

import multiprocessing
import os
import tempfile
import time
from collections import deque
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

import lexome
from harness import (
    create_parser,
    get_peak_memory_bytes,
    measure_matmul_flops,
    print_report_header,
    print_row,
    start_server,
    time_call,
    time_median,
    wait_until_idle,
)

MODEL_NAME = "full"
UPDATE_EVENT_COUNT = 256  # the engine applies a low-rank update to D after this many events
OFFSET_EVENT_COUNT = 40  # a timed run starts and ends this many events after a low-rank update
TIMED_UPDATE_COUNT = 6
IO_CHUNK_BYTES = 2**24


class DenseBaseline(NamedTuple):
    query_seconds: float  # for a @ D
    event_seconds: float  # for one event's gemv and ger


def measure_dense_baseline(outcome_count):
    decision_matrix = np.full((outcome_count, outcome_count), 1e-3, np.float32)
    activations = np.full(outcome_count, 1e-3, np.float32)

    def learn_event():
        # Both calls use SciPy's BLAS, so that NumPy's thread pool does not compete with it.
        errors = -blas.sgemv(1, decision_matrix.T, activations)
        blas.sger(1e-3, errors, activations, a=decision_matrix.T, overwrite_a=True)

    return DenseBaseline(time_median(lambda: activations @ decision_matrix, 9), time_median(learn_event, 9))


def evict_from_page_cache(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_sequentially(path):
    buffer = bytearray(IO_CHUNK_BYTES)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def write_sequentially(path, size_bytes):
    chunk = os.urandom(IO_CHUNK_BYTES)
    with path.open("wb", buffering=0) as file:
        for _ in range(size_bytes // len(chunk)):
            file.write(chunk)
        os.fsync(file.fileno())


def learn_with_new_client(data_directory, events):
    with lexome.open(data_directory) as client:
        client.model(MODEL_NAME).learn(events, progress=False)


class FullSizeBenchmark:
    """The benchmark's cases, which all use one model and cycle through `events`."""

    def __init__(self, data_directory, model, server_pid, events, baseline):
        self._data_directory = data_directory
        self._model = model
        self._server_pid = server_pid
        self._events = cycle(events)
        self._baseline = baseline

    def learn_events(self, event_count):
        self._model.learn(self._take_events(event_count), progress=False)

    def _take_events(self, event_count):
        return list(islice(self._events, event_count))

    def _print_throughput(self, title, events_per_second):
        event_seconds = self._baseline.event_seconds
        baseline_text = f"gemv and ger: {1 / event_seconds:.2f}"
        print_row(title, f"{events_per_second:.1f} per second", baseline_text, events_per_second * event_seconds)

    def _print_speedup(self, title, seconds):
        query_seconds = self._baseline.query_seconds
        print_row(title, f"{seconds * 1e3:.2f} ms", f"a @ D: {query_seconds * 1e3:.0f} ms", query_seconds / seconds)

    def _print_relative_latency(self, title, seconds):
        query_seconds = self._baseline.query_seconds
        baseline_text = f"a @ D: {query_seconds * 1e3:.0f} ms"
        print_row(f"{title} (lower is better)", f"{seconds * 1e3:.0f} ms", baseline_text, seconds / query_seconds)

    def _measure_steady_throughput(self, learn):
        """Return the events per second of `learn(events)` over TIMED_UPDATE_COUNT whole update periods."""
        wait_until_idle(self._server_pid)
        self.learn_events(UPDATE_EVENT_COUNT + OFFSET_EVENT_COUNT)
        events = self._take_events(TIMED_UPDATE_COUNT * UPDATE_EVENT_COUNT)
        return len(events) / time_call(learn, events)

    def measure_sustained_learning(self):
        wait_until_idle(self._server_pid)
        info = self._model.info()
        flop_count_per_event = 2 * info.outcome_count**2 + 4 * info.outcome_count * info.cue_count
        max_throughput = measure_matmul_flops() / flop_count_per_event
        for option in 3, 2:
            self._model.configure(option=option)
            throughput = self._measure_steady_throughput(lambda events: self._model.learn(events, progress=False))
            self._print_throughput(f"Option {option}, sustained", throughput)
        baseline_text = f"its matrix products only: {max_throughput:.1f}"
        print_row("Option 2, sustained", f"{throughput:.1f} per second", baseline_text, throughput / max_throughput)

    def measure_idle_queries(self):
        wait_until_idle(self._server_pid)
        model = self._model
        inputs = [cues for cues, _ in self._take_events(500)]
        inputs_by_cue_count = {len(cues): cues for cues in inputs}
        durations = [
            time_call(model.classify, cues, rule=lexome.ExpectedRank()) for cues in inputs_by_cue_count.values()
        ]
        self._print_relative_latency("First expected-rank query at a cue count, median", np.median(durations))
        for rule in lexome.Cutoff(), lexome.Top(10), lexome.Gap(), lexome.ExpectedRank():
            durations = [time_call(model.classify, cues, rule=rule) for cues in inputs]
            self._print_speedup(f"Classify, idle, median: {type(rule).__name__}", np.median(durations))
        self._print_speedup("classify_many, per input", time_call(list, model.classify_many(inputs)) / len(inputs))
        events = self._take_events(1000)
        self._print_speedup("evaluate, per event", time_call(model.evaluate, events, progress=False) / len(events))

    def measure_queries_while_learning(self):
        learner_arguments = (self._data_directory, self._take_events(8 * UPDATE_EVENT_COUNT))
        learner = multiprocessing.get_context("spawn").Process(target=learn_with_new_client, args=learner_arguments)
        initial_event_count = self._model.info().events_seen
        learner.start()
        while self._model.info().events_seen == initial_event_count:
            time.sleep(0.02)
        durations = []
        while learner.is_alive():
            cues, _ = next(self._events)
            durations.append(time_call(self._model.classify, cues))
            time.sleep(0.02)
        self._print_speedup("Classify during bulk learning, median", np.median(durations))
        self._print_speedup("Classify during bulk learning, 99th percentile", np.percentile(durations, 99))

    def measure_alternating_calls(self):
        def learn_and_classify(events):
            for cues, outcomes in events[:-OFFSET_EVENT_COUNT]:
                self._model.learn([(cues, outcomes)], progress=False)
                self._model.classify(cues)
            # A low-rank update may still be running. A final batch waits for it, so that its time is included.
            self._model.learn(events[-OFFSET_EVENT_COUNT:], progress=False)

        self._print_throughput("Learn one, classify one", self._measure_steady_throughput(learn_and_classify))

    def measure_acknowledgement_latency(self):
        wait_until_idle(self._server_pid)
        events_per_second = 5
        start_time = time.perf_counter()
        latencies = []
        for index, event in enumerate(self._take_events(UPDATE_EVENT_COUNT + 64)):
            scheduled_time = start_time + index / events_per_second
            time.sleep(max(0, scheduled_time - time.perf_counter()))
            self._model.learn([event], progress=False)
            latencies.append(time.perf_counter() - scheduled_time)
        title = f"Acknowledgement at {events_per_second} events per second, 99th percentile"
        self._print_relative_latency(title, np.percentile(latencies, 99))

    def report_and_reset_peak_memory(self, phase):
        peak_bytes = get_peak_memory_bytes(self._server_pid)
        Path(f"/proc/{self._server_pid}/clear_refs").write_text("5")
        info = self._model.info()
        # With D, the model also stores V, which has the shape of W.
        column_count = info.outcome_count + 2 * info.cue_count if info.settings.eta_d else info.cue_count
        matrix_bytes = 4 * info.outcome_count * column_count
        baseline_text = f"matrices: {matrix_bytes / 1e9:.2f} GB"
        print_row(f"Peak memory in {phase}", f"{peak_bytes / 1e9:.2f} GB", baseline_text, peak_bytes / matrix_bytes)

    def measure_storage(self):
        self.report_and_reset_peak_memory("learning D")
        wait_until_idle(self._server_pid)
        save_seconds = time_call(self._model.checkpoint, "full")
        self.report_and_reset_peak_memory("a checkpoint")
        [checkpoint] = [checkpoint for checkpoint in self._model.checkpoints() if checkpoint.name == "full"]
        path = Path(self._data_directory, checkpoint.path)
        # The state must differ from the checkpoint, or the restore loads nothing.
        self.learn_events(1)
        self._model.checkpoint("later")
        evict_from_page_cache(path)
        restore_seconds = time_call(self._model.restore, checkpoint.name)
        self.report_and_reset_peak_memory("a restore")
        evict_from_page_cache(path)
        read_seconds = time_call(read_sequentially, path)
        evict_from_page_cache(path)
        write_seconds = time_call(write_sequentially, path.with_name("io-probe"), checkpoint.size)
        print_row(
            f"Checkpoint of {checkpoint.size / 1e9:.1f} GB (lower is better)",
            f"{save_seconds:.1f} s",
            f"write and fsync: {write_seconds:.1f} s",
            save_seconds / write_seconds,
        )
        print_row(
            "Cold restore (lower is better)",
            f"{restore_seconds:.1f} s",
            f"cold read: {read_seconds:.1f} s",
            restore_seconds / read_seconds,
        )


CASES = {
    "sustained": FullSizeBenchmark.measure_sustained_learning,
    "idle": FullSizeBenchmark.measure_idle_queries,
    "while_learning": FullSizeBenchmark.measure_queries_while_learning,
    "one_by_one": FullSizeBenchmark.measure_alternating_calls,
    "acknowledgements": FullSizeBenchmark.measure_acknowledgement_latency,
    "storage": FullSizeBenchmark.measure_storage,
}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("corpus", type=Path, help="a pyndl event file")
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    print_report_header()
    distinct_outcomes = set()
    last_events = deque(maxlen=20_000)
    for cues, outcomes in lexome.read(arguments.corpus):
        distinct_outcomes.update(outcomes)
        last_events.append((cues, outcomes))
    # The baseline runs first, because its D and the server's may not both fit in memory.
    baseline = measure_dense_baseline(len(distinct_outcomes))
    with tempfile.TemporaryDirectory() as data_directory, start_server(data_directory) as server:
        model = server.client.create(MODEL_NAME, eta_d=0)
        benchmark = FullSizeBenchmark(data_directory, model, server.pid, last_events, baseline)
        seconds = time_call(model.learn, lexome.read(arguments.corpus))
        phase = f"growth, W alone ({model.info().events_seen:,} events in {seconds:.0f} s)"
        benchmark.report_and_reset_peak_memory(phase)
        model.configure(eta_d=0.001)
        benchmark.learn_events(UPDATE_EVENT_COUNT)
        for case_name in arguments.only:
            if case_name != "storage":  # otherwise an automatic checkpoint could pause learning during the case
                model.checkpoint("full")
            CASES[case_name](benchmark)
        model.delete()


if __name__ == "__main__":
    main()
