"""Time each operation through each interface, on a small and a larger model, against a lower bound. Lower is better.

python benchmarks/interfaces.py [--only calls small larger "larger: solve"]

A command's lower bound includes starting Python and importing the libraries that it requires.
"""

import asyncio
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lexome
import lexome.aio
from harness import (
    consume_iterable,
    generate_model_name,
    parse_case_filter,
    print_report_header,
    start_server,
    time_awaitable,
    time_call,
    time_median,
)
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub
from lower_bounds import IoBounds, LowerBound, WorkloadCost, estimate_arithmetic, print_bound_row
from synthetic_data import LabelDistribution, Workload, build_requests, generate_events

# Each workload's model has its name.
WORKLOADS = {
    "small": Workload(2000, LabelDistribution(500, 20), LabelDistribution(20, 2)),
    "larger": Workload(20_000, LabelDistribution(5000, 20), LabelDistribution(1000, 2)),
}
REPEAT_COUNTS = {"calls": 300, "small": 9, "larger": 1}
OUTCOME_PAIRS = list(itertools.combinations([f"O{index}" for index in range(20)], 2))
VECTOR_DIMENSION_COUNT = 20


class Case(NamedTuple):
    """One operation in each interface that has it.

    Attributes:
        bound: The lower bound on its duration.
        call_python: A function of a client and a model, either both sync or both asyncio.
        command: Its command line, in which {new_name} is an unused model name and other fields are input files.
        call_grpc: A function of a gRPC stub, if that differs from the Python client by more than a call's overhead.
    """

    bound: LowerBound
    call_python: Callable
    command: str = ""
    call_grpc: Callable | None = None


def create_upload_call(method_name, template, events):
    requests = build_requests(template, events)
    return lambda stub: consume_iterable(getattr(stub, method_name)(iter(requests)))


def create_download_call(model_name, matrix_name):
    request = pb.ReadMatrixRequest(model=model_name, matrix=matrix_name)
    return lambda stub: consume_iterable(stub.ReadMatrix(request))


def create_space_call(events, query_space):
    """Return a `Case.call_python` for `query_space(model.space(events))`. With asyncio, `space` is also awaited."""

    async def query_async(model):
        return await query_space(await model.space(events))

    return lambda _, model: query_space(model.space(events)) if isinstance(model, lexome.Model) else query_async(model)


def build_unary_cases(model_name, event, io_bounds):
    """Return the cases with one small request and response."""
    cues, outcomes = event
    classify_request = pb.ClassifyRequest(model=model_name, cues=cues)
    learn_request = pb.LearnRequest(model=model_name, batch=pb.Batch(events=[pb.Event(cues=cues, outcomes=outcomes)]))
    return {
        "classify": Case(
            io_bounds.empty_call,
            lambda _, model: model.classify(cues),
            "classify text",
            lambda stub: stub.Classify(classify_request),
        ),
        "info": Case(io_bounds.empty_call, lambda _, model: model.info(), "info"),
        "evaluate one event": Case(io_bounds.empty_call, lambda _, model: model.evaluate([event])),
        "learn one event": Case(
            io_bounds.durable_call,
            lambda _, model: model.learn([event]),
            call_grpc=lambda stub: stub.LearnBatch(learn_request),
        ),
        "configure": Case(io_bounds.durable_call, lambda _, model: model.configure(eta=0.001)),
    }


def build_query_cases(model_name, events, cost, io_bounds):
    cues, _ = events[0]
    weight_count = cost.cue_count * cost.outcome_count
    scoring_bound = cost.estimate_bound(cost.scoring_flop_count)
    return {
        "weights": Case(
            io_bounds.estimate_transfer(4 * weight_count),
            lambda _, model: model.weights(),
            "weights",
            create_download_call(model_name, "W"),
        ),
        "decision": Case(
            io_bounds.estimate_transfer(4 * cost.outcome_count**2),
            lambda _, model: model.decision(),
            "decision",
            create_download_call(model_name, "D"),
        ),
        "explain": Case(
            io_bounds.empty_call + estimate_arithmetic(2 * cost.outcome_count**2),
            lambda _, model: model.explain(cues),
            "explain " + " ".join(f"--cue {cue}" for cue in cues),
        ),
        "evaluate": Case(
            scoring_bound,
            lambda _, model: model.evaluate(events),
            "evaluate {events}",
            create_upload_call("Evaluate", pb.EvaluateRequest(model=model_name), events),
        ),
        "measures": Case(
            scoring_bound,
            lambda _, model: model.measures(events),
            "measures {items} --csv",
            create_upload_call("Measure", pb.MeasureRequest(model=model_name), events),
        ),
        "prune": Case(
            cost.estimate_bound(cost.activation_flop_count + weight_count),
            lambda _, model: model.prune(events, keep=1000),
            "prune {events} --keep 1000",
            create_upload_call("Prune", pb.PruneRequest(model=model_name, keep=1000), events),
        ),
    }


def build_semantic_space_cases(model_name, events, cost):
    score_count = len(events) * cost.outcome_count
    return {
        "similarity": Case(
            cost.estimate_bound(cost.scoring_flop_count),
            create_space_call(events, lambda space: space.similarity(OUTCOME_PAIRS)),
            "similarity {events} --pairs {pairs}",
        ),
        "neighbours": Case(
            cost.estimate_bound(cost.scoring_flop_count + score_count * cost.outcome_count),
            create_space_call(events, lambda space: space.neighbours()),
            "neighbours {events} --csv",
            create_upload_call("Correlate", pb.CorrelateRequest(model=model_name, neighbours={"k": 10}), events),
        ),
        "vectors": Case(
            cost.estimate_bound(cost.scoring_flop_count + 4 * score_count * VECTOR_DIMENSION_COUNT),
            create_space_call(events, lambda space: space.vectors(dimensions=VECTOR_DIMENSION_COUNT)),
            f"vectors {{events}} --dimensions {VECTOR_DIMENSION_COUNT} --csv",
        ),
    }


def build_storage_cases(export_path, io_bounds):
    size_bytes = export_path.stat().st_size
    copy_bound = io_bounds.estimate_transfer(size_bytes) + io_bounds.measure_write(size_bytes)
    load_bound = io_bounds.durable_call + io_bounds.measure_read(size_bytes)
    return {
        "export": Case(copy_bound, lambda _, model: model.export(export_path), "export {export}"),
        "import": Case(
            copy_bound,
            lambda client, _: client.import_model(generate_model_name(), export_path),
            "import {export} -m {new_name}",
        ),
        "fork": Case(load_bound, lambda _, model: model.fork(generate_model_name()), "fork {new_name}"),
        "restore": Case(load_bound, lambda _, model: model.restore("saved", discard=True), "restore saved --discard"),
    }


def build_learning_cases(model_name, events, cost, io_bounds):
    cues, _ = events[0]
    weight_count = cost.cue_count * cost.outcome_count
    learning_bound = cost.estimate_bound(cost.learning_flop_count)
    solve_flop_count = 2 * cost.activation_flop_count + 6 * weight_count * cost.outcome_count
    solve_flop_count += 4 * cost.outcome_count**3
    # The solver uses float64, which has half the throughput.
    solve_bound = cost.estimate_bound(2 * solve_flop_count) + io_bounds.measure_write(4 * weight_count)
    return {
        "learn": Case(
            learning_bound,
            lambda _, model: model.learn(events),
            "learn {events}",
            create_upload_call("Learn", pb.LearnRequest(model=model_name), events),
        ),
        "test-then-train": Case(
            learning_bound,
            lambda _, model: model.evaluate(events, learn=True),
            "evaluate {events} --learn",
            create_upload_call("Observe", pb.ObserveRequest(model=model_name, test={}), events),
        ),
        "trial by trial": Case(
            learning_bound,
            lambda _, model: model.measures(events, learn=True),
            "measures {items} --learn --csv",
        ),
        "learning curves": Case(
            learning_bound,
            lambda _, model: model.watch(events, outcomes=["O0", "O1"], cues=cues[:1]),
            f"watch {{events}} --outcome O0 --outcome O1 --cue {cues[0]}",
        ),
        "solve": Case(
            solve_bound,
            lambda _, model: model.solve(events),
            "solve {events}",
            create_upload_call("Solve", pb.SolveRequest(model=model_name), events),
        ),
    }


def run_python(*arguments):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has cached bytecode
    command = [sys.executable, *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment)


def measure_import_bound(module_names):
    return LowerBound(time_median(lambda: run_python("-c", f"import {module_names}"), 3), "imports")


class InterfaceBenchmark:
    """One trained model, both on `server` and in a data directory for embedded commands."""

    def __init__(self, server, directory, model_name, io_bounds, import_bounds):
        self._server = server
        self._io_bounds = io_bounds
        self._import_bounds = import_bounds
        embedded_directory = directory / "embedded"
        self._connection_flags = {"remote": ["--server", server.address], "embedded": ["--data", embedded_directory]}
        self._events = list(generate_events(WORKLOADS[model_name]))
        self._paths = {
            "events": directory / f"{model_name}.tab",
            "export": directory / f"{model_name}.h5",
            "items": directory / f"{model_name}-items.csv",
            "pairs": directory / f"{model_name}-pairs.csv",
        }
        self._write_input_files()
        self._model = server.client.create(model_name)
        self._model.learn(self._events, progress=False)
        self._model.checkpoint("saved")
        self._model.export(self._paths["export"])
        with lexome.open(embedded_directory) as embedded_client:
            embedded_client.import_model(model_name, self._paths["export"]).checkpoint("saved")

    def _write_input_files(self):
        lexome.write(self._events, self._paths["events"])
        pair_lines = [f"{first},{second}\n" for first, second in OUTCOME_PAIRS]
        self._paths["pairs"].write_text("word1,word2\n" + "".join(pair_lines))
        item_lines = [f"{'_'.join(cues)},{'_'.join(outcomes)}\n" for cues, outcomes in self._events]
        self._paths["items"].write_text("cues,outcomes\n" + "".join(item_lines))

    def build_case_groups(self):
        """Return {group name: {case name: Case}}. Within a group, the cases that change the model are last."""
        model_name = self._model.name
        cost = WorkloadCost(self._events)
        groups = {}
        if model_name == "small":
            groups["calls"] = build_unary_cases(model_name, self._events[0], self._io_bounds)
        groups[model_name] = (
            build_query_cases(model_name, self._events, cost, self._io_bounds)
            | build_semantic_space_cases(model_name, self._events, cost)
            | build_storage_cases(self._paths["export"], self._io_bounds)
            | build_learning_cases(model_name, self._events, cost, self._io_bounds)
        )
        return groups

    def run_case(self, title, case, repeat_count):
        """Print each interface's median of `repeat_count` runs. A command runs once, since its time varies little."""
        client = self._server.client
        for name in set(client.models()) - set(WORKLOADS):  # the previous case's forks and imports
            client.delete(name)
        call_sync = partial(case.call_python, client, self._model)
        call_sync()  # loads libraries and kernels
        print_bound_row(f"{title}, Python", time_median(call_sync, repeat_count), case.bound)
        print_bound_row(f"{title}, asyncio", asyncio.run(self._time_asyncio(case, repeat_count)), case.bound)
        if case.call_grpc:
            call_grpc = partial(case.call_grpc, LexomeStub(self._io_bounds.channel))
            print_bound_row(f"{title}, gRPC", time_median(call_grpc, repeat_count), case.bound)
        if case.command:
            for mode, flags in self._connection_flags.items():
                seconds = self._time_command(case.command, flags)
                print_bound_row(f"{title}, command, {mode}", seconds, self._import_bounds[mode] + case.bound)

    def _time_command(self, command_line, connection_flags):
        fields = self._paths | {"new_name": generate_model_name()}
        command, *arguments = (word.format(**fields) for word in command_line.split())
        return time_call(run_python, "-m", "lexome", command, "-m", self._model.name, *arguments, *connection_flags)

    async def _time_asyncio(self, case, repeat_count):
        async with lexome.aio.connect(self._server.address) as client:
            call_async = partial(case.call_python, client, await client.model(self._model.name))
            return np.median([await time_awaitable(call_async) for _ in range(repeat_count)])


def main():
    is_selected = parse_case_filter(__doc__)
    print_report_header()
    with tempfile.TemporaryDirectory() as directory, start_server(Path(directory, "data")) as server:
        io_bounds = IoBounds(directory, server.address)
        import_bounds = {
            "remote": measure_import_bound("grpc, typer"),
            "embedded": measure_import_bound("grpc, numba, h5py"),
        }
        if is_selected("calls", "--help"):
            seconds = time_median(lambda: run_python("-m", "lexome", "--help"), 5)
            print_bound_row("--help", seconds, import_bounds["remote"])
        for model_name in WORKLOADS:
            benchmark = InterfaceBenchmark(server, Path(directory), model_name, io_bounds, import_bounds)
            for group_name, cases in benchmark.build_case_groups().items():
                for case_name, case in cases.items():
                    if is_selected(group_name, case_name):
                        benchmark.run_case(f"{group_name}: {case_name}", case, REPEAT_COUNTS[group_name])


if __name__ == "__main__":
    main()
