"""Time the solver and the analyses at the corpus's full size, each against a lower bound or a loop of calls.

python benchmarks/analyses.py CORPUS BIBTEX_TRAIN
"""

import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
import psutil

import lexome
from full_size import measure_dense_baseline
from harness import create_parser, measure_matmul_flops, print_report_header, print_row, start_server, time_call

LOOP_EVENT_COUNT = 200
SOLVE_BASELINE_FLOP_COUNT = 100e12


def get_process_tree_memory_bytes(pid):
    """Return the resident memory of a process and its children, which include the solver."""
    parent = psutil.Process(pid)
    total_bytes = 0
    for process in [parent, *parent.children()]:
        with suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_info().rss
    return total_bytes


def benchmark_solve(model, server_pid, events, query_inputs):
    """Print the solve's time and peak memory, and return the 99th percentile of concurrent queries' seconds."""
    baseline_seconds = SOLVE_BASELINE_FLOP_COUNT / measure_matmul_flops()
    inputs = cycle(query_inputs)
    query_durations = []
    peak_bytes = 0
    with ThreadPoolExecutor() as pool:
        future = pool.submit(time_call, model.solve, events, progress=False)
        while not future.done():
            query_durations.append(time_call(model.classify, next(inputs)))
            peak_bytes = max(peak_bytes, get_process_tree_memory_bytes(server_pid))
            time.sleep(0.1)
    seconds = future.result()
    print_row(
        f"Solve, peak {peak_bytes / 1e9:.1f} GB (lower is better)",
        f"{seconds:.0f} s",
        f"100 TFLOP of matrix products: {baseline_seconds:.0f} s",
        seconds / baseline_seconds,
    )
    return np.percentile(query_durations, 99)


def iter_analysis_timings(model, events, words):
    """Yield (title, seconds) for each analysis that does not change the model."""
    test_events = events[-1000:]
    score_types = ["activation", "prediction", "solved"]
    yield "Evaluate 1,000 events", time_call(model.evaluate, test_events)
    seconds = time_call(model.evaluate, test_events, scores=score_types, per_event=True)
    yield "Evaluate 1,000 events, three score types with rows", seconds
    yield f"Measures of {len(words):,} words", time_call(model.measures, words)
    cues, _ = events[0]
    yield "Explain", time_call(model.explain, cues)
    yield "Prune, and evaluate 1,000 events", time_call(model.prune, test_events, threshold=0.01)
    space = model.space(events, scores="solved")
    yield f"3,000 similarities over {len(events):,} events", time_call(space.similarity, pairwise(words[:3001]))
    yield "Neighbours of 100 outcomes", time_call(space.neighbours, words[:100])
    yield "Vectors of 300 dimensions for all outcomes", time_call(space.vectors, dimensions=300)


def benchmark_corpus(server, path):
    outcome_counts = Counter()
    recent_events = deque(maxlen=17_000)
    for cues, outcomes in lexome.read(path):
        outcome_counts.update(outcomes)
        recent_events.append((cues, outcomes))
    last_events = list(recent_events)
    words = [word for word, _ in outcome_counts.most_common(8866)]
    query_seconds = measure_dense_baseline(len(outcome_counts)).query_seconds

    def print_relative_latency(title, seconds):
        baseline_text = f"a @ D: {query_seconds * 1e3:.0f} ms"
        print_row(f"{title} (lower is better)", f"{seconds * 1e3:,.0f} ms", baseline_text, seconds / query_seconds)

    model = server.client.create("full", eta_d=0)
    model.learn(lexome.read(path))
    latency_seconds = benchmark_solve(model, server.pid, lexome.read(path), [cues for cues, _ in last_events])
    print_relative_latency("Classify during the solve, 99th percentile", latency_seconds)
    for title, seconds in iter_analysis_timings(model, last_events, words):
        print_relative_latency(title, seconds)
    benchmark_prequential_scoring(model, "full size", last_events[:2000], [(word, [word]) for word in words[:2000]])
    model.delete()


def compare_with_loop(title, seconds, model, events, query_event):
    """Compare the `seconds` of a batched call on `events` with a loop of `query_event(event)` and `learn`."""
    loop_events = events[:LOOP_EVENT_COUNT]
    start_time = time.perf_counter()
    for event in loop_events:
        query_event(event)
        model.learn([event])
    loop_throughput = len(loop_events) / (time.perf_counter() - start_time)
    throughput = len(events) / seconds
    baseline_text = f"a loop of calls: {loop_throughput:,.0f}"
    print_row(title, f"{throughput:,.0f} events/s", baseline_text, throughput / loop_throughput)


def benchmark_prequential_scoring(model, data_name, events, trials):
    seconds = time_call(model.evaluate, events, learn=True)
    compare_with_loop(f"Test-then-train, {data_name}", seconds, model, events, lambda event: model.classify(event[0]))
    seconds = time_call(model.measures, trials, learn=True)
    compare_with_loop(f"Trial by trial, {data_name}", seconds, model, trials, lambda event: model.measures([event]))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("corpus", type=Path, help="a pyndl event file")
    parser.add_argument("bibtex", type=Path, help="Bibtex's training split, as a pyndl event file")
    arguments = parser.parse_args()
    print_report_header()
    with tempfile.TemporaryDirectory() as data_directory, start_server(data_directory) as server:
        model = server.client.create("bibtex")
        events = list(lexome.read(arguments.bibtex))
        model.measures(events[:10], learn=True)  # imports pandas
        benchmark_prequential_scoring(model, "Bibtex", events * 4, events)
        benchmark_corpus(server, arguments.corpus)


if __name__ == "__main__":
    main()
