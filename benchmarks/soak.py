"""Run 32 clients with a random mix of operations, and monitor the server's resource usage. Linux only.

python benchmarks/soak.py [--minutes 15]

The exit status is 1 if any model's event count differs from the number of events that were acknowledged.
"""

import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import lexome
from harness import create_parser, start_server

CLIENT_COUNT = 32
MODEL_COUNT = 8
CUE_COUNT = 500
OUTCOME_COUNT = 1200
OPERATIONS_PER_CONNECTION = 200
RULES = [lexome.Cutoff(), lexome.Top(5), lexome.Gap(), lexome.ExpectedRank()]
OPERATION_WEIGHTS = {
    "learn one": 20,
    "learn many": 5,
    "classify": 40,
    "classify many": 5,
    "evaluate": 2,
    "weights": 2,
    "configure": 1,
    "invalid event": 1,
    "checkpoint": 0.2,
    "fork": 0.2,
    "export": 0.05,
}


def sample_events(rng, event_count):
    events = []
    for _ in range(event_count):
        cue_ids = rng.sample(range(CUE_COUNT), rng.randint(1, 30))
        events.append(([f"c{cue_id}" for cue_id in cue_ids], [f"O{rng.randrange(OUTCOME_COUNT)}"]))
    return events


def run_operation(operation, client, model, rng, export_path):
    """Run `operation` on `model`, and return the number of events that it added to that model."""
    temporary_name = export_path.stem
    match operation:
        case "learn one":
            return model.learn(sample_events(rng, 1)).learned
        case "learn many":
            return model.learn(sample_events(rng, 300)).learned
        case "classify":
            [(cues, _)] = sample_events(rng, 1)
            model.classify(cues, rule=rng.choice(RULES))
        case "classify many":
            list(model.classify_many(cues for cues, _ in sample_events(rng, 100)))
        case "evaluate":
            model.evaluate(sample_events(rng, 100))
        case "weights":
            model.weights(outcomes=["O1", "O2"])
        case "configure":
            model.configure(eta=rng.choice([0.001, 0.01]), option=rng.choice([2, 3]))
        case "invalid event":
            try:
                model.learn([*sample_events(rng, 5), ([""], [])])
            except lexome.InvalidInputError as error:
                return error.learned
        case "checkpoint":
            model.checkpoint("latest")
        case "fork":
            fork = model.fork(temporary_name)
            fork.checkpoint("start")
            fork.learn(sample_events(rng, 20))
            fork.restore("start", discard=True)
            fork.delete()
        case "export":
            model.export(export_path)
            client.import_model(temporary_name, export_path).delete()
    return 0


def run_client(directory, client_index, deadline):
    """Run random operations until `deadline`. Return the operation count, and the events learned by model name."""
    rng = random.Random(client_index)
    export_path = Path(directory, f"client-{client_index}.h5")
    operation_count = 0
    learned_counts = Counter()
    while time.monotonic() < deadline:
        with lexome.open(Path(directory, "data")) as client:
            for _ in range(OPERATIONS_PER_CONNECTION):
                model = client.model(f"shared-{rng.randrange(MODEL_COUNT)}")
                [operation] = rng.choices(list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()))
                learned_counts[model.name] += run_operation(operation, client, model, rng, export_path)
                operation_count += 1
                if time.monotonic() > deadline:
                    break
    return operation_count, learned_counts


def monitor_server(pid, minute_count):
    process = psutil.Process(pid)
    print("minute, median resident MB, threads, open files")
    for minute in range(1, minute_count + 1):
        resident_sizes = []
        for _ in range(60):
            time.sleep(1)
            resident_sizes.append(process.memory_info().rss)
        median_bytes = statistics.median_high(resident_sizes)
        print(f"{minute}, {median_bytes / 1e6:.0f}, {process.num_threads()}, {process.num_fds()}", flush=True)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--minutes", type=int, default=15)
    minute_count = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as directory, start_server(Path(directory, "data")) as server:
        models = [server.client.create(f"shared-{index}") for index in range(MODEL_COUNT)]
        initial_events = [([f"c{index % CUE_COUNT}"], [f"O{index}"]) for index in range(OUTCOME_COUNT)]
        for model in models:
            model.learn(initial_events)
        deadline = time.monotonic() + 60 * minute_count
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            futures = [pool.submit(run_client, directory, index, deadline) for index in range(CLIENT_COUNT)]
            monitor_server(server.pid, minute_count)
        results = [future.result() for future in futures]
        operation_count = sum(count for count, _ in results)
        learned_counts = sum((counts for _, counts in results), Counter())
        mismatch_count = sum(
            model.info().events_seen != len(initial_events) + learned_counts[model.name] for model in models
        )
    print(f"{operation_count:,} operations, {learned_counts.total():,} events")
    print(f"Models with a wrong event count: {mismatch_count}")
    sys.exit(1 if mismatch_count else 0)


if __name__ == "__main__":
    main()
