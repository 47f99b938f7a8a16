"""Every call to a server process that is stopped by SIGSTOP ends at its timeout."""

import asyncio
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

import lexome
import lexome.aio
from lexome.operations import comparison
from processes import run_command, start_server_process, wait_until

TIMEOUT_SECONDS = 2
MAX_DURATION_SECONDS = 12  # far below gRPC's own limits, of which the lowest is 20 s for a handshake
EVENTS = [(["a", "b"], ["x"]), (["b", "c"], ["y"])]


@pytest.fixture(scope="module")
def server_process(tmp_path_factory):
    with start_server_process(tmp_path_factory.mktemp("stopped") / "data") as (process, address):
        with lexome.connect(address) as client:
            model = client.create("model")
            model.learn(EVENTS)
            model.checkpoint("saved")
        yield psutil.Process(process.pid), address


def stop_process(process):
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)


@contextmanager
def resume_on_exit(process):
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def measure_timeout(call):
    """Return the seconds after which `call` raises DeadlineExceededError."""
    start_time = time.monotonic()
    with pytest.raises(lexome.DeadlineExceededError):
        call()
    return time.monotonic() - start_time


def test_every_call_times_out(server_process, tmp_path):
    process, address = server_process
    with lexome.connect(address) as setup_client:
        setup_client.model("model").export(tmp_path / "model.h5")
    with (
        lexome.connect(address, timeout=TIMEOUT_SECONDS) as client,
        lexome.connect(address, timeout=TIMEOUT_SECONDS) as unconnected_client,
        resume_on_exit(process),
    ):
        model = client.model("model")
        calls = {
            "first call": unconnected_client.models,
            "healthy": client.healthy,
            "create": lambda: client.create("created"),
            "import": lambda: client.import_model("imported", tmp_path / "model.h5"),
            "classify": lambda: model.classify(["a"]),
            "classify_many": lambda: list(model.classify_many([["a"]])),
            "small learn": lambda: model.learn(EVENTS),
            "streamed learn": lambda: model.learn(iter(EVENTS * 10_000)),
            "evaluate": lambda: model.evaluate(EVENTS),
            "explain": lambda: model.explain(["a"]),
            "solve": lambda: model.solve(EVENTS),
            "weights": model.weights,
            "checkpoint": lambda: model.checkpoint("other"),
            "fork": lambda: model.fork("forked"),
            "export": lambda: model.export(tmp_path / "export.h5"),
            "delete": lambda: client.delete("missing"),
        }
        stop_process(process)
        with ThreadPoolExecutor(len(calls) + 1) as executor:
            command_future = executor.submit(
                run_command, "info", "--model", "model", "--server", address, LEXOME_TIMEOUT="1"
            )
            durations = dict(zip(calls, executor.map(measure_timeout, calls.values()), strict=True))
    min_seconds = TIMEOUT_SECONDS - 0.1
    assert {
        name: seconds for name, seconds in durations.items() if not min_seconds < seconds < MAX_DURATION_SECONDS
    } == {}
    assert command_future.result().returncode == 1
    assert "--timeout" in command_future.result().stderr
    assert not (tmp_path / "export.h5").exists()


@pytest.mark.parametrize("method_name", ["learn", "evaluate", "classify_many"])
def test_stream_times_out_partway(server_process, method_name):
    process, address = server_process
    with lexome.connect(address, timeout=TIMEOUT_SECONDS) as client:
        model = client.create(method_name)
        model.learn(EVENTS)

        def generate_events():
            yield from EVENTS
            model.info()  # within `learn`, this waits until the events so far are acknowledged
            stop_process(process)
            for _ in range(100_000):
                yield ["a" * 4000], ["x"]

        events = generate_events()
        source = (cues for cues, _ in events) if method_name == "classify_many" else events
        with resume_on_exit(process), pytest.raises(lexome.DeadlineExceededError) as raised:
            list(getattr(model, method_name)(source))
        assert raised.value.learned == (len(EVENTS) if method_name == "learn" else 0)
        assert set(model.classify(["b"], rule=lexome.Top(2)).outcomes) == {"x", "y"}


def test_compare_raises_its_timeout_before_it_deletes_its_models(server_process, monkeypatch):
    process, address = server_process
    server_resumed = threading.Event()
    deleted_names = []

    def delete_after_resume(connection, model_name, delete_model=comparison.delete_model):
        assert server_resumed.wait(MAX_DURATION_SECONDS)
        delete_model(connection, model_name)
        deleted_names.append(model_name)

    def generate_events():
        yield from EVENTS
        stop_process(process)

    monkeypatch.setattr(comparison, "delete_model", delete_after_resume)
    with lexome.connect(address, timeout=TIMEOUT_SECONDS) as client:
        with resume_on_exit(process), pytest.raises(lexome.DeadlineExceededError):
            client.compare(generate_events(), ["ndl", "hebb"])
        server_resumed.set()
        wait_until(lambda: len(deleted_names) == 2)
        assert not [name for name in client.models() if name.startswith("compare-")]


def test_suspended_client_does_not_time_out(server_process):
    process, address = server_process
    script = f"""
import os, signal, threading, lexome
model = lexome.connect({address!r}, timeout={TIMEOUT_SECONDS}).model("model")
os.kill({process.pid}, signal.SIGSTOP)
threading.Timer({TIMEOUT_SECONDS / 4}, os.kill, (os.getpid(), signal.SIGSTOP)).start()
model.checkpoint("suspended")
"""
    with resume_on_exit(process), psutil.Popen([sys.executable, "-c", script]) as client_process:
        with resume_on_exit(client_process):
            wait_until(lambda: client_process.status() == psutil.STATUS_STOPPED)
            time.sleep(TIMEOUT_SECONDS)
        time.sleep(TIMEOUT_SECONDS / 8)  # the client's watchdog runs before any response arrives
        process.send_signal(signal.SIGCONT)
        assert client_process.wait(60) == 0


def test_queued_asyncio_calls_share_one_timeout(server_process):
    process, address = server_process

    async def classify_concurrently():
        async with lexome.aio.connect(address, timeout=TIMEOUT_SECONDS) as client:
            model = await client.model("model")
            stop_process(process)
            async with asyncio.timeout(MAX_DURATION_SECONDS):
                calls = [model.classify(["a"]) for _ in range(320)]  # ten times as many as run at once
                return await asyncio.gather(*calls, model.learn(iter(EVENTS)), return_exceptions=True)

    with resume_on_exit(process):
        errors = asyncio.run(classify_concurrently())
    assert {type(error) for error in errors} == {lexome.DeadlineExceededError}
