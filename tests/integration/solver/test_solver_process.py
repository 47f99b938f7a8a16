"""The solver's subprocess: cancellation, timeouts, failures, and concurrent use of its model."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import numpy as np
import psutil
import pytest

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from oracle import generate_random_events, parse_events
from processes import wait_until
from solver_processes import find_solver_processes

pytestmark = pytest.mark.backend

MODEL_SETTINGS = {"eta": 0.01, "eta_d": 0, "keep_counts": True}
EVENT_COUNT = 3000


class SuspendedSolve(NamedTuple):
    model: lexome.Model
    call: grpc.Call
    process: psutil.Process


def learn_large_problem(model):
    """Learn enough labels that a solve runs in a subprocess."""
    model.learn(generate_random_events(np.random.default_rng(0), EVENT_COUNT, 400, 400))


@pytest.fixture
def suspended_solve(stub, create_model):
    """A raw Solve call whose process is suspended. The model has the checkpoint "before"."""
    model = create_model(**MODEL_SETTINGS)
    learn_large_problem(model)
    model.checkpoint("before")
    call = stub.Solve(iter([pb.SolveRequest(model=model.name, from_counts=True, last=True)]))
    assert next(call).stage == "Starting"
    [process] = find_solver_processes()
    process.suspend()
    yield SuspendedSolve(model, call, process)
    call.cancel()


def start_suspended_solve(executor, model):
    """Return the future of `model.solve()`, and its process, which is suspended."""
    learn_large_problem(model)
    future = executor.submit(model.solve)
    [process] = wait_until(find_solver_processes)
    process.suspend()
    return future, process


def test_cancellation_kills_solver_and_releases_its_memory(server, suspended_solve):
    budget = server.registry.budget
    bytes_during_solve = budget.get_used_bytes()
    suspended_solve.call.cancel()
    wait_until(lambda: not find_solver_processes() and budget.get_used_bytes() < bytes_during_solve)
    assert suspended_solve.model.info().solved_at is None


def test_stuck_solver_times_out_and_is_killed(server, create_model):
    model_name = create_model(**MODEL_SETTINGS).name
    with lexome.connect(server.address, timeout=3) as client, ThreadPoolExecutor(1) as executor:
        future, _ = start_suspended_solve(executor, client.model(model_name))
        with pytest.raises(lexome.DeadlineExceededError):
            future.result(60)
    wait_until(lambda: not find_solver_processes())


@pytest.mark.parametrize("target", ["server", "solver"])
def test_stop_during_a_solve_raises_unavailable(start_server, target):
    with start_server() as (server, client), ThreadPoolExecutor(1) as executor:
        future, process = start_suspended_solve(executor, client.create("model", **MODEL_SETTINGS))
        if target == "server":
            server.registry.close()
        else:
            process.terminate()
            process.resume()
        with pytest.raises(lexome.UnavailableError, match="stop"):
            future.result(60)


def test_learning_and_queries_continue_during_solve(server, suspended_solve):
    model, call, process = suspended_solve
    assert server.registry.loaders[model.name].reservation.pin_count  # so the model cannot be evicted
    assert model.learn(parse_events("new -> NEW")).events_seen == EVENT_COUNT + 1
    assert model.classify(["new"], rule=lexome.Top(1)).outcomes.keys() == {"NEW"}
    process.resume()
    responses = list(call)
    fractions = [response.share for response in responses]
    assert fractions == sorted(fractions)
    assert len({response.stage for response in responses}) > 3
    assert responses[-1].solution.events_seen == model.info().solved_at == EVENT_COUNT


def test_restore_aborts_solve(suspended_solve):
    suspended_solve.model.restore("before")
    with pytest.raises(grpc.RpcError, match="restored or deleted"):
        list(suspended_solve.call)
    assert suspended_solve.model.info().solved_at is None


def test_killed_solver_fails_call(suspended_solve):
    suspended_solve.process.kill()
    with pytest.raises(grpc.RpcError, match="solving failed"):
        list(suspended_solve.call)
