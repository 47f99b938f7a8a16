"""Compare each model kind, through the client, with the same updates in PyTorch on the CPU, one event at a time.

python benchmarks/model_kinds.py [--size small|large] [--only TEXT]

Lexome is timed from a list of labelled events to the last acknowledgement, over TCP and with the log on disk. PyTorch
receives precomputed tensors, and runs with the fastest combination of one or all threads and sparse or dense inputs.
Both accumulate the squared error, and their weights must agree. "In place" uses explicit updates, and "autograd" uses
`optim.SGD`.
"""

import statistics
import tempfile
import time
from functools import partial
from itertools import cycle, islice, product
from typing import NamedTuple

import numpy as np
import psutil
import torch

from harness import create_parser, generate_model_name, print_report_header, print_row, start_server, time_call
from torch_learners import (
    AutogradLearner,
    CompetitiveLearner,
    CovarianceKalmanLearner,
    EventTensors,
    FeedforwardLearner,
    PotterKalmanLearner,
)

REPEAT_COUNT = 3
RUN_SECONDS = 0.4
EVENT_COUNT = 4000
VERIFIED_EVENT_COUNT = 200  # the weights are compared after this many events
EVENTS_PER_CLOCK_CHECK = 50


class ProblemSize(NamedTuple):
    cue_count: int
    outcome_count: int
    cues_per_event: int
    outcomes_per_event: int
    hidden_count: int  # also the number of competitive units


SIZES = {
    "small": ProblemSize(cue_count=100, outcome_count=60, cues_per_event=8, outcomes_per_event=4, hidden_count=50),
    "large": ProblemSize(cue_count=2000, outcome_count=1000, cues_per_event=60, outcomes_per_event=8, hidden_count=200),
}


def iter_cases(size):
    """Yield (name, model settings, PyTorch learner classes by name)."""
    explicit_updates = {"in place": FeedforwardLearner}
    with_autograd = explicit_updates | {"autograd": AutogradLearner}
    hidden_layer = {"hidden": size.hidden_count, "eta": 0.01, "spread": 0.1}
    yield "delta, linear", {"kind": "delta", "units": "linear", "eta": 0.005}, with_autograd
    yield "delta, logistic, momentum", {"kind": "delta", "eta": 0.005, "momentum": 0.9}, with_autograd
    yield "hebb", {"kind": "hebb", "eta": 0.001}, explicit_updates
    yield "hebb, auto", {"kind": "hebb", "auto": True, "eta": 0.001}, explicit_updates
    yield "backprop", {"kind": "backprop", **hidden_layer}, with_autograd
    yield "backprop, momentum", {"kind": "backprop", **hidden_layer, "eta": 0.002, "momentum": 0.9}, with_autograd
    competitive = {"kind": "competitive", "clusters": size.hidden_count, "conscience": False, "eta": 0.05}
    yield "competitive", competitive, {"in place": CompetitiveLearner}
    yield "srn", {"kind": "srn", **hidden_layer}, with_autograd
    kalman_learners = {"in place": PotterKalmanLearner, "covariance": CovarianceKalmanLearner}
    yield "ndl, Kalman", {"d_rule": "kalman", "eta": 0.005, "eta_d": 1}, kalman_learners


def sample_label_ids(label_count, labels_per_event, rng):
    """Return EVENT_COUNT arrays of distinct label ids, with Zipf-distributed frequencies."""
    weights = 1 / np.arange(1, label_count + 1)
    probabilities = weights / weights.sum()
    return [rng.choice(label_count, labels_per_event, replace=False, p=probabilities) for _ in range(EVENT_COUNT)]


def build_event(cue_ids, outcome_ids):
    return [f"c{cue_id}" for cue_id in cue_ids], [f"o{outcome_id}" for outcome_id in outcome_ids]


def build_indicator_vector(label_ids, length):
    return torch.zeros(length).index_fill_(0, torch.from_numpy(label_ids), 1)


def sample_events(size):
    """Return the same random events as (cues, outcomes) and as `EventTensors`."""
    rng = np.random.default_rng(0)
    cue_id_arrays = sample_label_ids(size.cue_count, size.cues_per_event, rng)
    outcome_id_arrays = sample_label_ids(size.outcome_count, size.outcomes_per_event, rng)
    events = []
    event_tensors = []
    for cue_ids, outcome_ids in zip(cue_id_arrays, outcome_id_arrays, strict=True):
        events.append(build_event(cue_ids, outcome_ids))
        cue_vector = build_indicator_vector(cue_ids, size.cue_count)
        target_vector = build_indicator_vector(outcome_ids, size.outcome_count)
        event_tensors.append(EventTensors(torch.from_numpy(cue_ids), cue_vector, target_vector))
    return events, event_tensors


def create_untrained_model(client, size, settings):
    """Return a model that has all labels and still has its initial weights."""
    model = client.create(generate_model_name(), **settings | {"eta": 0})
    model.learn([build_event(range(size.cue_count), range(size.outcome_count))])
    if "clusters" in settings:  # with zero weights, rounding errors would decide the winners
        weights = model.weights()
        model.delete()
        values = np.random.default_rng(0).uniform(0, 2 * size.cues_per_event / size.cue_count, weights.shape)
        model = client.import_model(generate_model_name(), weights.copy(data=values.astype("float32")), **settings)
    model.configure(eta=settings["eta"])
    return model


def read_matrices(model, settings):
    """Return each layer's weights with shape (inputs, units), followed by D for an ndl model."""
    matrices = [model.weights(layer=layer) for layer in range(len(settings.hidden) + 1)]
    if settings.kind == "ndl":
        matrices.append(model.decision())
    return [torch.tensor(matrix.values.T.copy()) for matrix in matrices]


def train_torch_learner(learner, event_tensors):
    with torch.set_grad_enabled(isinstance(learner, AutogradLearner)):
        for event in event_tensors:
            learner.learn_event(event)


def measure_torch_throughput(learner, event_tensors, min_seconds):
    """Train for at least `min_seconds`, and return the events per second."""
    source = cycle(event_tensors)
    event_count = 0
    elapsed_seconds = 0
    start_time = time.perf_counter()
    while elapsed_seconds < min_seconds:
        train_torch_learner(learner, islice(source, EVENTS_PER_CLOCK_CHECK))
        event_count += EVENTS_PER_CLOCK_CHECK
        elapsed_seconds = time.perf_counter() - start_time
    return event_count / elapsed_seconds


def measure_best_torch_throughput(create_learner, event_tensors, expected_matrices):
    """Verify each configuration against `expected_matrices`, and return the fastest one's events per second."""
    throughputs = {}
    for thread_count, is_sparse in product({1, psutil.cpu_count()}, (True, False)):
        torch.set_num_threads(thread_count)
        learner = create_learner(is_sparse)
        train_torch_learner(learner, event_tensors[:VERIFIED_EVENT_COUNT])
        for actual, expected in zip(learner.get_matrices(), expected_matrices, strict=True):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        throughputs[thread_count, learner] = measure_torch_throughput(learner, event_tensors, RUN_SECONDS / 4)
    thread_count, learner = max(throughputs, key=throughputs.get)
    torch.set_num_threads(thread_count)
    return statistics.median(measure_torch_throughput(learner, event_tensors, RUN_SECONDS) for _ in range(REPEAT_COUNT))


def measure_lexome_throughput(model, events):
    estimated_throughput = len(events) / time_call(model.learn, events)
    run_events = list(islice(cycle(events), round(2 * RUN_SECONDS * estimated_throughput)))
    durations = [time_call(model.learn, run_events, progress=False) for _ in range(REPEAT_COUNT)]
    return len(run_events) / statistics.median(durations)


def benchmark_size(client, size_name, name_filter):
    size = SIZES[size_name]
    events, event_tensors = sample_events(size)
    for case_name, case_settings, learner_classes in iter_cases(size):
        if name_filter not in case_name:
            continue
        model = create_untrained_model(client, size, case_settings)
        settings = model.info().settings
        initial_matrices = read_matrices(model, settings)
        model.learn(events[:VERIFIED_EVENT_COUNT])
        expected_matrices = read_matrices(model, settings)
        throughput = measure_lexome_throughput(model, events)
        model.delete()
        for learner_name, learner_class in learner_classes.items():
            create_learner = partial(learner_class, settings, initial_matrices)
            torch_throughput = measure_best_torch_throughput(create_learner, event_tensors, expected_matrices)
            print_row(
                f"{case_name}; {size_name}",
                f"{throughput:,.0f} events/s",
                f"{learner_name}: {torch_throughput:,.0f}",
                throughput / torch_throughput,
            )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--size", choices=SIZES)
    parser.add_argument("--only", default="", help="run only the cases whose names contain this text")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # as Lexome does
    print_report_header()
    with tempfile.TemporaryDirectory() as data_directory, start_server(data_directory) as server:
        for size_name in [arguments.size] if arguments.size else SIZES:
            benchmark_size(server.client, size_name, arguments.only)


if __name__ == "__main__":
    main()
