"""Kill a server repeatedly while several producers send events, and compare each model with the reference.

Each event has a cue of its own, so a model's list of cues is the order in which it learned the events. Running this
file starts the server process.
"""

import collections
import contextlib
import functools
import itertools
import os
import queue
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lexome
from lexome_server.application import process
from lexome_server.application.server_config import ServerConfig
from lexome_server.learners.batch import Hyperparameters
from lexome_server.learners.ndl.learner import NdlLearner
from lexome_server.learners.ndl.reference import NdlReference
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.learners.ndl.tuning import Tuning
from lexome_server.operations.learn_session import LearnSession
from lexome_server.registry import model_loader
from lexome_server.runtime.checkpoint_manager import CheckpointManager, CheckpointPolicy
from lexome_server.storage.event_log import EventLog

TOLERANCE = 1e-10

_PRODUCER_COUNT = 4
_EVENTS_PER_PRODUCER = 400
_LEARNING_RATE = 0.05
_ANY_MOMENT = "any moment"


class Phase(NamedTuple):
    """A function of the server, the class or module through which it is called, and about how many lines it runs."""

    owner: object
    function: Callable
    line_count: int


PHASES = {
    "learning step": Phase(LearnSession, LearnSession._run_step, 3000),
    "log write": Phase(EventLog, EventLog._write_rows, 60),
    "low-rank update": Phase(NdlLearner, NdlLearner.run_maintenance_step, 2000),
    "snapshot": Phase(CheckpointManager, CheckpointManager.save_snapshot, 3000),
    "log trimming": Phase(CheckpointManager, CheckpointManager._remove_old_files, 150),
    "recovery": Phase(model_loader, model_loader.recover_state, 1500),
}


class ModelAudit(NamedTuple):
    lost_count: int
    duplicated_count: int
    max_difference: float  # of W and D from the reference


class CrashReport(NamedTuple):
    kill_counts: collections.Counter  # by phase
    event_count: int
    lost_count: int
    duplicated_count: int
    max_difference: float


def run_crash_test(kill_count):
    """Learn with new models until the server has been killed `kill_count` times, and return a CrashReport."""
    result_queue = queue.Queue()
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(_PRODUCER_COUNT + 1) as executor:
        supervisor = executor.submit(_restart_and_kill, directory, kill_count, result_queue)
        try:
            with lexome.connect(f"unix:{directory}/socket") as client:
                _wait_for_server(client, supervisor)
                trained_models = []
                while result_queue.empty() and not supervisor.done():
                    trained_models.append(_train_model(client, f"m{len(trained_models)}", executor))
                # The audits come last, so that every model has also been through all later crashes.
                audits = [_audit_model(model, streams) for model, streams in trained_models]
        finally:
            if not supervisor.done():
                kill_counts = result_queue.get().copy()
                result_queue.task_done()
        supervisor.result()
    return CrashReport(
        kill_counts=kill_counts,
        event_count=len(audits) * _PRODUCER_COUNT * _EVENTS_PER_PRODUCER,
        lost_count=sum(audit.lost_count for audit in audits),
        duplicated_count=sum(audit.duplicated_count for audit in audits),
        max_difference=max(audit.max_difference for audit in audits),
    )


def _run_server(directory, phase_name, seed):
    """Run a server that sends itself SIGKILL at a random line of the phase, if `phase_name` is in PHASES."""
    if phase_name in PHASES:
        _install_kill_trigger(PHASES[phase_name], seed)
    tuning = Tuning(panel_width=64, max_update_rank=32, max_interleaved_batch_size=4, min_outcomes_for_v=0)
    config = ServerConfig(
        f"unix:{directory}/socket", checkpoint_policy=CheckpointPolicy(interval=0.03), backend=LocalBackend(tuning)
    )
    process.run_server(Path(directory, "data"), config)


def _install_kill_trigger(phase, seed):
    countdown = itertools.count(random.Random(seed).randrange(phase.line_count), -1)

    def trace_line(frame, event, argument):
        if "lexome_server" not in frame.f_code.co_filename:
            return None
        if next(countdown) <= 0:
            os.write(1, b"killed in the phase")
            os.kill(os.getpid(), signal.SIGKILL)
        return trace_line

    @functools.wraps(phase.function)
    def call_with_tracing(*arguments, **keywords):
        sys.settrace(trace_line)
        try:
            return phase.function(*arguments, **keywords)
        finally:
            sys.settrace(None)

    setattr(phase.owner, phase.function.__name__, call_with_tracing)


def _restart_and_kill(directory, kill_count, result_queue):
    """Start and kill `kill_count` servers, and put the kill counts by phase into `result_queue`.

    One more server runs until that item is marked as done.
    """
    generator = random.Random(0)
    kill_counts = collections.Counter()
    for index, phase_name in zip(range(kill_count + 1), itertools.cycle([_ANY_MOMENT, *PHASES])):
        is_last = index == kill_count
        command = [sys.executable, __file__, directory, "" if is_last else phase_name, str(index)]
        environment = os.environ | {"TMPDIR": directory}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as server:
            has_started = any(b'"serving"' in line for line in server.stderr)
            threading.Thread(target=collections.deque, args=(server.stderr, 0), daemon=True).start()  # drains the pipe
            if is_last:
                result_queue.put(kill_counts)
                result_queue.join()
            elif has_started:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    # A server that has started has finished its recovery. In any other phase it kills itself.
                    server.wait(generator.uniform(0, 0.5) if phase_name in (_ANY_MOMENT, "recovery") else 60)
            server.kill()
            assert server.wait() == -signal.SIGKILL, "the server exited before it was killed"
            kill_counts[phase_name if server.stdout.read() else _ANY_MOMENT] += 1


def _wait_for_server(client, supervisor):
    while not supervisor.done():
        with contextlib.suppress(lexome.UnavailableError):
            client.models()
            return
        time.sleep(0.02)


def _train_model(client, name, executor):
    """Create a model, train it from all producers concurrently, and return it with each producer's events."""
    model = client.create(name, eta=_LEARNING_RATE, eta_d=_LEARNING_RATE, dtype="float64")
    streams = [_generate_events(name, producer_index) for producer_index in range(_PRODUCER_COUNT)]
    learned_counts = executor.map(functools.partial(_send_events, model), streams)
    assert sum(learned_counts) == _PRODUCER_COUNT * _EVENTS_PER_PRODUCER
    return model, streams


def _generate_events(model_name, producer_index):
    generator = random.Random(f"{model_name} {producer_index}")
    return [
        (
            [f"{producer_index}:{event_index}", *(f"c{index}" for index in generator.sample(range(12), 3))],
            [f"O{index}" for index in generator.sample(range(150), 3)],
        )
        for event_index in range(_EVENTS_PER_PRODUCER)
    ]


def _send_events(model, events):
    """Learn `events` as one long stream or in many calls, and return the number that was acknowledged."""
    generator = random.Random(str(events[0]))

    def iter_with_delays(call_events):
        for event in call_events:
            time.sleep(generator.choice([0, 0, 0, 0.02]))
            yield event

    call_size = generator.choice([len(events), 25])
    starts = range(0, len(events), call_size)
    return sum(model.learn(iter_with_delays(events[start : start + call_size])).learned for start in starts)


def _audit_model(model, streams):
    weights = model.weights()
    cues = weights.cues.values
    outcomes = weights.outcomes.values
    events_by_id = {
        event_cues[0]: (event_cues, event_outcomes) for stream in streams for event_cues, event_outcomes in stream
    }
    learned_ids = [cue for cue in cues if cue in events_by_id]
    for producer_index in range(_PRODUCER_COUNT):
        indices = [int(cue.split(":")[1]) for cue in learned_ids if cue.startswith(f"{producer_index}:")]
        assert indices == sorted(indices), "a producer's events are out of order"
    reference = NdlReference(len(cues), len(outcomes))
    hyperparameters = Hyperparameters(eta_d=_LEARNING_RATE, option=2)
    for event_cues, event_outcomes in map(events_by_id.get, learned_ids):
        cue_vector = np.isin(cues, event_cues) * 1.0
        reference.learn_event(cue_vector, np.isin(outcomes, event_outcomes) * 1.0, _LEARNING_RATE, hyperparameters)
    return ModelAudit(
        lost_count=len(events_by_id) - len(learned_ids),
        duplicated_count=model.info().events_seen - len(learned_ids),
        max_difference=max(
            np.abs(weights.values - reference.W).max(), np.abs(model.decision().values - reference.D).max()
        ),
    )


if __name__ == "__main__":
    _run_server(*sys.argv[1:])
