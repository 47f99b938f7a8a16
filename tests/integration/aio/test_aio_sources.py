"""Streaming from async sources: ordering, buffering, errors and server restarts."""

import asyncio
import itertools
from contextlib import aclosing

import numpy as np
import pytest

import lexome
import lexome.aio
from async_helpers import iter_async, iter_async_then_block, run_in_event_loop, wait_for_call_threads
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from lexome_server.rpc.authentication import AccessPolicy
from oracle import Oracle, generate_random_events, parse_events

EVENTS = generate_random_events(np.random.default_rng(0), 200, 30, 12)
EVENT = (["a"], ["A"])


@run_in_event_loop
async def test_events_of_a_slow_source_are_learned_as_they_arrive(open_model_pair):
    async with open_model_pair() as (_, model, sync_model):

        async def generate_events():
            for event_count, event in enumerate(EVENTS[:5], 1):
                yield event
                while sync_model.info().events_seen < event_count:  # unlike `model.info`, this does not flush
                    await asyncio.sleep(0.002)

        assert (await model.learn(generate_events())).learned == 5


@run_in_event_loop
async def test_call_from_the_source_takes_effect_after_its_earlier_events(open_model_pair, create_model):
    async with open_model_pair() as (client, model, sync_model):
        other_model = await client.model(create_model().name)

        async def generate_nested_events():
            assert (await model.info()).events_seen == 120
            yield EVENT

        async def generate_events():
            for event_count, event in enumerate(EVENTS, 1):
                yield event
                if event_count == 70:
                    assert (await model.configure(eta=0.02)).events_seen == 70
                if event_count == 120:
                    await other_model.learn(generate_nested_events())
                if event_count == 150:
                    assert [result.events_seen async for result in model.classify_many(["text"])] == [150]

        await model.learn(generate_events())
        oracle = Oracle(EVENTS).learn(EVENTS[:70])
        oracle.eta = 0.02
        oracle.learn(EVENTS[70:]).assert_matches(sync_model)


@run_in_event_loop
async def test_source_may_reuse_its_containers(open_model_pair):
    async def generate_events():
        reused_cues = {}
        reused_outcomes = []
        for cues, outcomes in EVENTS:
            reused_cues.clear()
            reused_cues.update(dict.fromkeys(cues, 1))
            reused_outcomes[:] = outcomes
            yield reused_cues, reused_outcomes

    async with open_model_pair() as (_, model, sync_model):
        await model.learn(generate_events())
        Oracle(EVENTS).learn(EVENTS).assert_matches(sync_model)


@run_in_event_loop
async def test_fast_source_needs_few_thread_wakeups_and_does_not_block_the_loop(open_model_pair, monkeypatch):
    loop = asyncio.get_running_loop()
    wakeups = []
    call_soon_threadsafe = loop.call_soon_threadsafe
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *args: wakeups.append(call_soon_threadsafe(*args)))
    loop_iteration_count = 0
    async with open_model_pair() as (_, model, _):
        learn_task = asyncio.create_task(model.learn(iter_async([EVENT] * 15_000)))
        while not learn_task.done():
            await asyncio.sleep(0)
            loop_iteration_count += 1
        assert learn_task.result().learned == 15_000
    assert len(wakeups) < 100
    assert loop_iteration_count > 10


@run_in_event_loop
async def test_error_is_raised_after_the_earlier_events_are_learned(open_model_pair):
    async def generate_event_then_fail():
        yield EVENT
        raise ZeroDivisionError

    async with open_model_pair() as (_, model, sync_model):
        with pytest.raises(ZeroDivisionError):
            await model.learn(generate_event_then_fail())
        with pytest.raises(lexome.InvalidInputError, match="event 3: it must be a pair") as raised:
            await model.learn(iter_async_then_block([EVENT, EVENT, 7]))
        assert (raised.value.learned, sync_model.info().events_seen) == (2, 3)
        for invalid_source in 7, "text", {"a": "A"}:
            with pytest.raises(lexome.InvalidInputError, match="events"):
                await model.learn(invalid_source)
            with pytest.raises(lexome.InvalidInputError, match="inputs"):
                await anext(model.classify_many(invalid_source))


@pytest.mark.parametrize("invalid_input", [7, [""]], ids=["rejected by the client", "rejected by the server"])
@run_in_event_loop
async def test_classify_many_flushes_results_when_its_source_blocks(open_model_pair, invalid_input):
    async with open_model_pair() as (_, model, _):
        await model.learn(parse_events("a -> A", "b -> B"))
        results_received = asyncio.Event()

        async def generate_inputs():
            yield ["a"]
            yield ["b"]
            await results_received.wait()
            yield invalid_input

        results = model.classify_many(generate_inputs(), rule=lexome.Top(1))
        assert [list((await anext(results)).outcomes) for _ in range(2)] == [["A"], ["B"]]
        results_received.set()
        with pytest.raises(lexome.InvalidInputError, match="input 3:"):
            await anext(results)


@pytest.mark.parametrize("to_source", [iter, iter_async])
@run_in_event_loop
async def test_classify_many_has_a_bounded_read_ahead(open_model_pair, to_source):
    input_counter = itertools.count()
    async with open_model_pair() as (_, model, _):
        async with aclosing(model.classify_many(to_source(["a"] for _ in input_counter))) as results:
            for _ in range(3000):
                await anext(results)
            await asyncio.sleep(0.3)
        wait_for_call_threads()
    assert next(input_counter) < 12_000


@run_in_event_loop
async def test_learn_with_a_token_continues_after_a_server_restart(tmp_path):
    token = "sixteen-characters"
    access_policy = AccessPolicy(token)
    servers = [Server(tmp_path, ServerConfig("127.0.0.1:0", access_policy=access_policy))]
    address = servers[0].address

    async def generate_events():
        for event_index, event in enumerate(EVENTS):
            if event_index == 100:
                servers.pop().stop()
            if event_index == 150:
                await asyncio.sleep(0.05)
                servers.append(Server(tmp_path, ServerConfig(address, access_policy=access_policy)))
            yield event

    try:
        async with lexome.aio.connect(address, token) as client:
            model = await client.create("m", eta=0.1, eta_d=0.1, dtype="float64")
            assert (await model.learn(generate_events())).events_seen == len(EVENTS)
        with lexome.connect(address, token) as client:
            Oracle(EVENTS).learn(EVENTS).assert_matches(client.model("m"))
    finally:
        for server in servers:
            server.stop()
