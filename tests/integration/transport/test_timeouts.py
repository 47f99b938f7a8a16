"""A call is timed from its last progress, and the time in the user's own code does not count."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.concurrency.progress import report_progress
from lexome_server.runtime import state_serialization
from lexome_server.runtime.checkpoint_manager import CheckpointPolicy
from lexome_server.storage import checkpoint_file
from processes import wait_until

TIMEOUT_SECONDS = 2
DELAY_SECONDS = 1.5 * TIMEOUT_SECONDS
EVENTS = [(["a", "b"], ["x"]), (["b", "c"], ["y"])]


def add_delay_with_progress(monkeypatch, owner, function_name):
    """Make a function report progress for longer than the timeout before it runs."""
    original_function = getattr(owner, function_name)

    def run_slowly(*arguments, **options):
        end_time = time.monotonic() + DELAY_SECONDS
        while time.monotonic() < end_time:
            report_progress()
            time.sleep(0.05)
        return original_function(*arguments, **options)

    monkeypatch.setattr(owner, function_name, run_slowly)


def run_concurrently(*calls):
    with ThreadPoolExecutor(len(calls)) as executor:
        return [future.result() for future in [executor.submit(call) for call in calls]]


def test_calls_outlast_the_timeout_while_a_model_loads(start_server, monkeypatch):
    names = ["queried", "trained", "streamed", "restored"]
    with start_server() as (_, client):
        for name in names:
            model = client.create(name)
            model.learn(EVENTS)
            model.checkpoint("saved")
    with start_server() as (server, _), lexome.connect(server.address, timeout=TIMEOUT_SECONDS) as client:
        queried, trained, streamed, restored = map(client.model, names)
        add_delay_with_progress(monkeypatch, state_serialization, "load_checkpoint")
        results = run_concurrently(
            lambda: queried.classify(["a"]),
            lambda: trained.learn(EVENTS),
            lambda: streamed.learn(iter(EVENTS)),
            lambda: restored.restore("saved"),
        )
        assert [result.events_seen for result in results] == [2, 4, 4, 2]
        assert trained.info().events_seen == 4  # the request that was sent twice is learned once


def test_calls_outlast_the_timeout_while_a_model_is_saved(start_server, monkeypatch, tmp_path):
    with start_server() as (server, _), lexome.connect(server.address, timeout=TIMEOUT_SECONDS) as client:
        saved, forked, exported = (client.create(name) for name in ["saved", "forked", "exported"])
        for model in saved, forked, exported:
            model.learn(EVENTS)
        add_delay_with_progress(monkeypatch, checkpoint_file, "write_checkpoint")
        checkpoint, fork, _ = run_concurrently(
            lambda: saved.checkpoint("slow"),
            lambda: forked.fork("fork"),
            lambda: exported.export(tmp_path / "model.h5"),
        )
        assert (checkpoint.events_seen, fork.info().events_seen) == (2, 2)
        assert (tmp_path / "model.h5").stat().st_size > 0


def test_learn_outlasts_an_automatic_checkpoint(start_server, monkeypatch):
    with (
        start_server(checkpoint_policy=CheckpointPolicy(interval=0)) as (server, _),
        lexome.connect(server.address, timeout=TIMEOUT_SECONDS) as client,
    ):
        model = client.create("model")

        def generate_events():
            yield EVENTS[0]
            model.info()  # waits for the acknowledgement, after which the writer starts to save
            yield EVENTS[1]

        add_delay_with_progress(monkeypatch, checkpoint_file, "write_checkpoint")
        start_time = time.monotonic()
        assert model.learn(generate_events()).learned == 2
        assert time.monotonic() - start_time > TIMEOUT_SECONDS


def test_compiling_a_kernel_counts_as_progress(stub):
    step_count = stub.GetProgress(pb.ProgressRequest()).step_count
    assert numba.njit(lambda value: value + 1)(1) == 2
    assert stub.GetProgress(pb.ProgressRequest()).step_count > step_count


def test_slow_source_or_consumer_does_not_time_out(server, create_model):
    name = create_model().name
    with lexome.connect(server.address, timeout=TIMEOUT_SECONDS) as client:
        model = client.model(name)
        model.learn(EVENTS)

        def generate_slowly(items):
            yield items[0]
            time.sleep(DELAY_SECONDS)
            yield from items[1:]

        def consume_slowly():
            results = model.classify_many([["a"]] * 5000)
            next(results)
            time.sleep(DELAY_SECONDS)
            return 1 + len(list(results))

        counts = run_concurrently(
            lambda: model.learn(generate_slowly(EVENTS)).learned,
            lambda: model.evaluate(generate_slowly(EVENTS)).events,
            lambda: model.solve(generate_slowly(EVENTS)).events,
            lambda: len(list(model.classify_many(generate_slowly([["a"], ["b"]])))),
            consume_slowly,
        )
    assert counts == [2, 2, 2, 2, 5000]


def test_blocked_writer_times_out_and_its_queued_jobs_are_dropped(server, create_model, tmp_path):
    event_path = tmp_path / "events.tab"
    lexome.write(EVENTS, event_path)
    control_model = create_model()  # its client has the default timeout
    control_model.learn(EVENTS)
    loader = server.registry.loaders[control_model.name]
    released = threading.Event()
    loader.model.writer.submit(lambda: released.wait(60))

    def expect_timeout(method_name, *arguments, **options):
        with pytest.raises(lexome.DeadlineExceededError, match=f"for {TIMEOUT_SECONDS} s"):
            getattr(model, method_name)(*arguments, **options)

    try:
        with lexome.connect(server.address, timeout=TIMEOUT_SECONDS) as client:
            model = client.model(control_model.name)
            run_concurrently(
                lambda: expect_timeout("learn", EVENTS),
                lambda: expect_timeout("learn", lexome.read(event_path)),
                lambda: expect_timeout("configure", eta=0.5),
                lambda: expect_timeout("checkpoint", "late"),
                lambda: expect_timeout("evaluate", EVENTS),
                lambda: expect_timeout("explain", ["a"]),
            )
            # Every handler ends, although the writer is still blocked.
            wait_until(lambda: not loader.reservation.pin_count)
    finally:
        released.set()
    assert control_model.learn(lexome.read(event_path), resume=True).events_seen == 4
    assert (control_model.info().settings.eta, control_model.checkpoints()) == (0.1, [])


@pytest.mark.parametrize("timeout", [0, -1, math.nan, "5", True])
def test_invalid_timeout_is_rejected(timeout):
    with pytest.raises(lexome.InvalidInputError, match="timeout must be"):
        lexome.connect(timeout=timeout)


@pytest.mark.parametrize("timeout", [None, math.inf, np.float32(30)])
def test_unlimited_and_numpy_timeouts_are_accepted(server, timeout):
    with lexome.connect(server.address, timeout=timeout) as client:
        assert client.healthy()
        assert isinstance(client.models(), list)
