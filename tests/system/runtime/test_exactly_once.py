"""No acknowledged change is lost, and no change is applied twice, across kills and restarts of real processes."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

import lexome
from crash_harness import PHASES, TOLERANCE, run_crash_test
from lexome.transport.connection import Connection
from oracle import assert_close, parse_events
from processes import LEXOME_COMMAND, read_endpoint, run_command, start_server_process, wait_until

pytestmark = pytest.mark.backend


def test_no_event_is_lost_or_duplicated_by_kills_in_every_phase():
    report = run_crash_test(kill_count=14)
    assert (report.kill_counts.total(), report.lost_count, report.duplicated_count) == (14, 0, 0)
    assert report.max_difference < TOLERANCE
    assert set(report.kill_counts) >= set(PHASES)


def test_forked_process_does_not_reuse_its_parents_request_ids():
    connection = Connection(0)
    read_descriptor, write_descriptor = os.pipe()
    with connection.acquire_request_id():
        pass
    with connection.acquire_request_id() as parent_id:
        pass
    child_pid = os.fork()
    if child_pid == 0:
        with connection.acquire_request_id() as child_id:
            os.write(write_descriptor, child_id.producer.encode())
        os._exit(0)
    os.waitpid(child_pid, 0)
    assert parent_id.number == 2
    assert os.read(read_descriptor, 99).decode() != parent_id.producer


def test_stream_resumes_after_its_source_idles_through_a_restart_and_the_reconnect_timeout(tmp_path):
    with ExitStack() as servers:
        servers.enter_context(start_server_process(tmp_path))
        with lexome.open(tmp_path, patience=0.5) as client:
            model = client.create("m")

            def generate_events():
                yield from parse_events("a -> A")
                model.info()
                servers.close()
                servers.enter_context(start_server_process(tmp_path))
                time.sleep(0.6)
                yield from parse_events("a -> A")

            assert model.learn(generate_events()).events_seen == 2


def test_classify_many_resumes_after_a_restart_and_keeps_its_input_numbers(tmp_path):
    with ExitStack() as servers:
        servers.enter_context(start_server_process(tmp_path))
        with lexome.open(tmp_path) as client:
            model = client.create("m", eta=1, eta_d=0)
            model.learn(parse_events("a -> A", "b -> B"))

            def generate_inputs():
                yield from [["a"]] * 3000  # the last of them are still in flight at the restart
                servers.close()
                servers.enter_context(start_server_process(tmp_path))
                yield from [["b"], lexome.PAUSE, [""]]

            outcomes = []
            with pytest.raises(lexome.InvalidInputError, match="input 3002: cues"):
                for classification in model.classify_many(generate_inputs()):
                    outcomes += classification.outcomes
            assert outcomes == ["A"] * 3000 + ["B"]


def test_every_type_of_change_survives_a_kill(tmp_path):
    with lexome.open(tmp_path) as client:

        def list_infos_without_memory():
            return [replace(client.model(name).info(), memory=0) for name in client.models()]

        model = client.create("m", eta=0.1, dtype="float64")
        model.learn(parse_events("a -> A"))
        model.checkpoint("one")
        model.learn(parse_events("x -> X"))
        model.restore("one")
        model.configure(eta=0.01, alpha={"a": 0.5})
        with pytest.raises(lexome.DivergenceError):
            model.learn([({"a": 1}, {"B": 2}), ({"refused": 100}, ["REFUSED"])])
        model.fork("copy").learn(parse_events("c -> C"))
        client.delete(client.create("deleted").name)
        expected_infos = list_infos_without_memory()
        os.kill(read_endpoint(tmp_path).pid, signal.SIGKILL)
        assert list_infos_without_memory() == expected_infos  # the client starts another server
        assert_close(model.weights(), [[0.05], [1]])


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop_signal: stop_signal.name)
def test_stream_resumes_after_a_restart_during_a_low_rank_update(tmp_path, stop_signal):
    address = f"unix:{tmp_path}/socket"
    restarted = threading.Event()

    def generate_events():
        for index in range(6000):
            assert index < 5990 or restarted.wait(60)
            yield [f"c{index % 4}"], [f"O{index % 4}"]

    with lexome.connect(address) as client, ThreadPoolExecutor() as executor:
        with start_server_process(tmp_path, listen=address) as (process, _):
            model = client.create("m", eta=0.001, dtype="float64")
            model.learn([([], [f"O{index}" for index in range(3000)])])  # so that updates of D take most of the time
            learning = executor.submit(model.learn, generate_events())
            wait_until(lambda: model.info().events_seen > 500)
            process.send_signal(stop_signal)
            assert process.wait() == (0 if stop_signal == signal.SIGTERM else -stop_signal)
        with start_server_process(tmp_path, listen=address):
            restarted.set()
            assert (learning.result().learned, learning.result().events_seen) == (6000, 6001)
            assert_close(model.weights(outcomes=["O0"]), [[1 - 0.999**1500, 0, 0, 0]])


def test_resume_after_the_client_was_killed(server, create_model, tmp_path):
    event_path = tmp_path / "events.tab"
    event_path.write_text("a\tA\t1000000\nb\tB\t5\n")
    model = create_model(eta=1e-6, eta_d=0)
    command = ["learn", str(event_path), "--model", model.name, "--server", server.address]
    with subprocess.Popen([*LEXOME_COMMAND, *command]) as process:
        wait_until(lambda: model.info().events_seen)
        process.kill()
    assert model.info().events_seen < 1_000_005
    for _ in range(2):
        assert run_command(*command, "--resume").returncode == 0
        assert model.info().events_seen == 1_000_005
    assert_close(model.weights(), [[1 - (1 - 1e-6) ** 1_000_000, 0], [0, 1 - (1 - 1e-6) ** 5]])
