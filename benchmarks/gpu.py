"""Measure option 2 on a PyTorch device: agreement with the default engine, the whole corpus, and 100,000 outcomes.

python benchmarks/gpu.py CORPUS
python benchmarks/gpu.py CORPUS --device cpu --prefix 2000 --events 5000 --outcomes 6000    # a test without a GPU
"""

import tempfile
from itertools import islice

import numpy as np
import torch

import lexome
from harness import create_parser, print_report_header, print_row, start_server, time_call, time_median

TARGET_SECONDS = 600  # for the whole corpus
MAX_ABSOLUTE_ERROR = 1e-4


def learn_prefix(events, *server_flags):
    """Learn `events` on a new server, and return the duration in seconds and the matrices by name."""
    with tempfile.TemporaryDirectory() as data_directory, start_server(data_directory, *server_flags) as server:
        server.client.create("warmup").learn(events[:300], progress=False)
        model = server.client.create("prefix")
        seconds = time_call(model.learn, events, progress=False)
        return seconds, {"W": model.weights().to_numpy(), "D": model.decision().to_numpy()}


def compare_with_default_engine(events, device):
    """Print the speed and the largest differences of `device`. Exit if one exceeds MAX_ABSOLUTE_ERROR."""
    device_seconds, device_matrices = learn_prefix(events, "--device", device)
    default_seconds, default_matrices = learn_prefix(events)
    print(f"PyTorch {torch.__version__}", *map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep=", ")
    print_report_header()
    print_row(
        f"The first {len(events):,} events",
        f"{device_seconds:.1f} s",
        f"The default engine: {default_seconds:.1f} s",
        default_seconds / device_seconds,
    )
    errors = {name: float(np.abs(matrix - default_matrices[name]).max()) for name, matrix in device_matrices.items()}
    for name, error in errors.items():
        title = f"{name}'s largest difference (lower is better)"
        print_row(title, f"{error:.1e}", f"{MAX_ABSOLUTE_ERROR:.0e}", error / MAX_ABSOLUTE_ERROR)
    if not all(error <= MAX_ABSOLUTE_ERROR for error in errors.values()):
        raise SystemExit(f"The results on {device} differ from the default engine's by more than {MAX_ABSOLUTE_ERROR}")


def multiply_outcomes(events, max_outcome_count):
    """Split each outcome into three by the event's index, and drop new outcomes beyond `max_outcome_count`."""
    known_labels = set()
    for index, (cues, outcomes) in enumerate(events):
        labels = [f"{outcome}/{index % 3}" for outcome in outcomes]
        new_labels = [label for label in labels if label not in known_labels]
        known_labels.update(new_labels[: max_outcome_count - len(known_labels)])
        yield cues, [label for label in labels if label in known_labels]


def benchmark_long_run(events, *server_flags):
    with tempfile.TemporaryDirectory() as data_directory, start_server(data_directory, *server_flags) as server:
        model = server.client.create("long-run")
        seconds = time_call(model.learn, events)
        info = model.info()
        query_seconds = time_median(lambda: model.classify("John kicked the bucket"), 200)
        model.delete()  # otherwise the server saves it at shutdown
    print_row(
        f"{info.events_seen:,} events, {info.outcome_count:,} outcomes, {info.memory / 1e9:.1f} GB",
        f"{seconds:.0f} s; a query {query_seconds * 1e3:.1f} ms",
        f"Target: {TARGET_SECONDS} s",
        TARGET_SECONDS / seconds,
    )


def read_corpus(path, max_event_count):
    # `learn` reads an event source faster if it is not wrapped in another iterator.
    events = lexome.read(path)
    return islice(events, max_event_count) if max_event_count else events


def main():
    parser = create_parser(__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prefix", type=int, default=30_000, help="events to compare; the default makes it build V")
    parser.add_argument("--events", type=int, help="the number of events in the long runs; default: all")
    parser.add_argument("--outcomes", type=int, default=100_000, help="the number of outcomes in the last run")
    arguments = parser.parse_args()
    compare_with_default_engine(list(read_corpus(arguments.corpus, arguments.prefix)), arguments.device)
    benchmark_long_run(read_corpus(arguments.corpus, arguments.events), "--device", arguments.device)
    events = multiply_outcomes(read_corpus(arguments.corpus, arguments.events), arguments.outcomes)
    # Automatic checkpoints are disabled, because one would take 50 GB of disk.
    benchmark_long_run(events, "--device", arguments.device, "--checkpoint-every", "1e9")


if __name__ == "__main__":
    main()
