"""The asyncio client has the methods and the results of the synchronous client."""

import inspect
from unittest import mock

import numpy as np
import pytest

import lexome
import lexome.aio
from async_helpers import iter_async, run_in_event_loop
from oracle import Oracle, assert_close, generate_random_events
from processes import read_endpoint

EVENTS = generate_random_events(np.random.default_rng(0), 200, 30, 12)


def describe_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


def get_public_methods(owner):
    return {name: method for name, method in inspect.getmembers(owner) if not name.startswith("_")}


@pytest.mark.parametrize("class_name", ["Client", "Model", "Space"])
def test_every_method_has_a_documented_async_counterpart_with_the_same_parameters(class_name):
    sync_methods = get_public_methods(getattr(lexome, class_name))
    async_methods = get_public_methods(getattr(lexome.aio, class_name))
    assert sync_methods.keys() == async_methods.keys()
    for name, method in async_methods.items():
        assert describe_parameters(method) == describe_parameters(sync_methods[name]), name
        assert (inspect.isasyncgenfunction if name == "classify_many" else inspect.iscoroutinefunction)(method), name
        assert method.__doc__, name


def test_open_and_connect_have_the_parameters_of_the_sync_functions():
    assert describe_parameters(lexome.aio.open) == describe_parameters(lexome.open)
    assert describe_parameters(lexome.aio.connect) == describe_parameters(lexome.connect)


@run_in_event_loop
async def test_model_methods_forward_every_argument():
    model = lexome.aio.Model(mock.Mock(), "model")
    model._call_sync_method = mock.AsyncMock()
    for name in get_public_methods(lexome.Model).keys() - {"classify_many", "space", "fork"}:
        signature = inspect.signature(getattr(lexome.Model, name))
        arguments = {parameter: object() for parameter in signature.parameters if parameter != "self"}
        await getattr(model, name)(**arguments)
        (_, sync_method, *args), kwargs = model._call_sync_method.call_args
        assert sync_method is getattr(lexome.Model, name)
        assert signature.bind(None, *args, **kwargs) == signature.bind(None, **arguments), name


@pytest.mark.parametrize("to_source", [list, iter, iter_async])
@run_in_event_loop
async def test_results_equal_those_of_the_sync_client(open_model_pair, client, to_source):
    async with open_model_pair() as (async_client, model, sync_model):
        assert (await model.learn(to_source(EVENTS))).learned == len(EVENTS)
        oracle = Oracle(EVENTS).learn(EVENTS)
        oracle.assert_matches(sync_model)

        inputs = [cues for cues, _ in EVENTS]
        options = {"scores": "activation", "rule": lexome.Top(2)}
        results = [result async for result in model.classify_many(to_source(inputs), **options)]
        for result, expected in zip(results, sync_model.classify_many(inputs, **options), strict=True):
            assert result.outcomes == pytest.approx(expected.outcomes)
        assert await model.classify(inputs[-1], **options) == sync_model.classify(inputs[-1], **options)

        expected_evaluation = sync_model.evaluate(EVENTS, **options)
        assert await model.evaluate(events=to_source(EVENTS), **options) == expected_evaluation
        assert await model.evaluate_words(to_source(EVENTS), **options) == expected_evaluation
        assert (await model.measures(to_source(EVENTS))).equals(sync_model.measures(EVENTS))
        pruned = await model.prune(to_source(EVENTS), keep=9)
        assert pruned.evaluations == sync_model.prune(EVENTS, keep=9).evaluations
        assert (await model.weights()).identical(sync_model.weights())
        estimate = await async_client.estimate(to_source(EVENTS), eta_d=0)
        assert estimate.memory == client.estimate(EVENTS, eta_d=0).memory

        space = await model.space(to_source(EVENTS))
        pairs = [("O0", "O1")]
        assert (await space.similarity(to_source(pairs))).equals(sync_model.space(EVENTS).similarity(pairs))
        assert (await space.neighbours(k=2)).equals(sync_model.space(EVENTS).neighbours(k=2))

        curves = await model.watch(to_source(EVENTS), outcomes=["O0"], inputs=to_source([["c0"]]), scores="prediction")
        assert_close(curves["value"].iloc[-1], oracle.learn(EVENTS).scores(["c0"])["O0"])


@run_in_event_loop
async def test_model_lifecycle_on_an_embedded_server(tmp_path):
    async with lexome.aio.open(tmp_path / "data") as client:
        assert await client.healthy()
        model = await client.create("m", eta=0.1, dtype="float64")
        await model.learn_in_two_passes(iter_async(EVENTS), eta_d=0.1)
        await model.checkpoint("saved")
        await model.export(tmp_path / "m.h5")
        forked_model = await model.fork("fork")
        await forked_model.learn(EVENTS)
        assert (await model.info()).events_seen == 400
        assert (await forked_model.info()).events_seen == 600
        await client.delete("fork")
        assert await client.models() == ["m"]
        with pytest.raises(lexome.NotFoundError):
            await client.model("fork")
        with pytest.raises(lexome.InvalidInputError, match="no setting 'function'"):
            await client.create("other", function=1)  # the name of a parameter of the dispatcher
        with pytest.raises(lexome.NotFoundError):
            await client.import_model("other", tmp_path / "missing")
    assert read_endpoint(tmp_path / "data") is None
    with pytest.raises(lexome.UnavailableError, match="closed"):
        await model.info()
