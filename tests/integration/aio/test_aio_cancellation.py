"""Cancelling a task or closing the asyncio client ends its calls, in the client and on the server."""

import asyncio
import itertools
import socket
import time

import numpy as np
import pytest

import lexome
import lexome.aio
from async_helpers import iter_async, iter_async_then_block, run_in_event_loop, wait_for_call_threads
from oracle import generate_random_events
from processes import read_endpoint, wait_until
from solver_processes import find_solver_processes

EVENT = (["a"], ["A"])


async def wait_for_events_seen(model, event_count):
    while (await model.info()).events_seen < event_count:
        await asyncio.sleep(0.005)


async def cancel_task(task):
    """Cancel `task`, check that its thread exits before the dispatcher's timeout of 1 s, and return the error."""
    start_time = time.monotonic()
    task.cancel()
    with pytest.raises(asyncio.CancelledError) as raised:
        await task
    assert time.monotonic() - start_time < 0.9
    return raised.value


@pytest.mark.parametrize(
    "to_source",
    [iter, iter_async, lambda events: iter_async_then_block(itertools.islice(events, 10))],
    ids=["iterator", "async iterator", "blocked async iterator"],
)
@run_in_event_loop
async def test_cancellation_stops_learning(open_model_pair, server, to_source):
    async with open_model_pair() as (_, model, sync_model):
        task = asyncio.create_task(model.learn(to_source(itertools.repeat(EVENT))))
        await wait_for_events_seen(model, 10)
        error = await cancel_task(task)
        wait_for_call_threads()
        wait_until(lambda: not server.registry.loaders[sync_model.name].reservation.pin_count)
        final_event_count = sync_model.info().events_seen
        assert error.learned <= final_event_count
        assert (await model.learn([EVENT])).events_seen == final_event_count + 1


@run_in_event_loop
async def test_cancellation_error_has_the_completed_rows(open_model_pair):
    async with open_model_pair() as (_, model, _):
        events_learned = asyncio.Event()

        async def generate_events_then_block():
            yield EVENT
            yield EVENT
            await model.info()  # waits until both events are acknowledged
            events_learned.set()
            await asyncio.Future()

        task = asyncio.create_task(model.measures(generate_events_then_block(), learn=True))
        await events_learned.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as raised:
            await task
    assert (raised.value.learned, raised.value.rows["event"].tolist()) == (2, [1, 2])


@run_in_event_loop
async def test_cancellation_terminates_the_solver_process(open_model_pair):
    async with open_model_pair(eta=0.01, eta_d=0) as (_, model, sync_model):
        events = generate_random_events(np.random.default_rng(0), 3000, 400, 400)  # too large to solve in the server
        await model.learn(events)
        task = asyncio.create_task(model.solve(iter_async(events)))
        [solver_process] = await asyncio.to_thread(wait_until, find_solver_processes)
        solver_process.suspend()
        await cancel_task(task)
        wait_until(lambda: not find_solver_processes())
        assert sync_model.info().solved_at is None


@run_in_event_loop
async def test_cancellation_ends_a_call_that_is_still_reading_its_source(open_model_pair):
    async with open_model_pair() as (client, model, _):
        for method in client.estimate, model.space, model.learn_in_two_passes:
            task = asyncio.create_task(method(itertools.repeat(EVENT)))
            await asyncio.sleep(0.02)
            await cancel_task(task)
            wait_for_call_threads()


@run_in_event_loop
async def test_cancellation_ends_a_query_to_an_unresponsive_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with lexome.aio.connect(f"127.0.0.1:{listener.getsockname()[1]}") as client:
            for method in client.models, client.healthy:
                task = asyncio.create_task(method())
                await asyncio.sleep(0.05)
                await cancel_task(task)


@run_in_event_loop
async def test_cancelled_open_stops_its_server(tmp_path):
    task = asyncio.ensure_future(lexome.aio.open(tmp_path))
    await asyncio.sleep(0.05)
    await cancel_task(task)
    wait_for_call_threads()
    assert (tmp_path / "lexome-server.log").exists()
    assert read_endpoint(tmp_path) is None


@run_in_event_loop
async def test_blocked_streams_do_not_starve_other_calls_and_end_when_the_client_closes(open_model_pair):
    async with open_model_pair() as (_, model, _):
        blocked_tasks = [asyncio.create_task(model.learn(iter_async_then_block([EVENT]))) for _ in range(50)]
        await wait_for_events_seen(model, 50)
        results = await asyncio.gather(*[model.classify(["a"]) for _ in range(400)])  # more than the server admits
        assert {result.events_seen for result in results} == {50}
        assert (await model.learn([EVENT])).events_seen == 51
    for error in await asyncio.gather(*blocked_tasks, return_exceptions=True):
        assert isinstance(error, lexome.UnavailableError)
