"""Comparing candidates with the synchronous and the asyncio client."""

import asyncio

import numpy as np
import pandas
import pytest

import lexome
import lexome.aio
from connectionist_oracle import create_oracle, generate_events
from lexome import plots
from lexome.operations.comparison import METRICS
from oracle import assert_close, generate_random_events
from processes import wait_until

EVENTS = generate_random_events(np.random.default_rng(0), 205, 12, 6)
DIVERGING_CANDIDATE = "delta units=linear eta=3"


@pytest.fixture
def client(client):
    """Check that the test leaves no temporary model on the shared server."""
    initial_names = set(client.models())
    yield client
    wait_until(lambda: set(client.models()) == initial_names)


def compute_rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def test_curves_and_table_have_the_errors_of_the_oracle(client):
    """The stream has more events than a batch, so a context reset between batches would change the errors."""
    events = generate_events(1, 100) + [lexome.Event(*event) for event in generate_events(2, 4200)]
    kinds = {"clustering": {"kind": "competitive", "clusters": 3}, "elman": {"kind": "srn", "hidden": (4,), "seed": 3}}
    comparison = client.compare(iter(events), kinds, points=10, dtype="float64")
    assert comparison.table["kind"].tolist() == list(kinds)
    for name, settings in kinds.items():
        errors = create_oracle(lexome.Settings().with_changes(settings, creating=True), events).learn_events(events)
        curve = comparison.curves[comparison.curves["kind"] == name]
        row = comparison.table.set_index("kind").loc[name]
        assert curve["events"].tolist() == list(range(430, 4301, 430))
        assert_close(curve["rms_error"], [compute_rms(segment) for segment in np.split(np.array(errors), 10)], 1e-9)
        assert_close(
            row[["events", "rms_error", "final_rms_error"]].tolist(),
            [4300, compute_rms(errors), compute_rms(errors[-430:])],
            1e-9,
        )


def test_each_candidate_has_the_metrics_of_evaluate_with_the_same_settings_and_rule(client):
    kinds = {
        "ndl  eta=0.1 d-rule=kalman lambda=2 betas=1,0.5": {
            "eta": 0.1,
            "d_rule": "kalman",
            "lambda_": 2,
            "betas": (1, 0.5),
        },
        "backprop hidden=5,3 seed=7": {"kind": "backprop", "hidden": [5, 3], "seed": 7},
        "hebb auto=false outcomes=O1": {"kind": "hebb", "outcomes": ["O1"]},
    }
    comparison = client.compare(EVENTS, list(kinds), rule=lexome.Top(2), points=1000, dtype="float64")
    assert len(comparison.curves) == 3 * len(EVENTS)
    for (_, row), settings in zip(comparison.table.iterrows(), kinds.values(), strict=True):
        model = client.create("compared", dtype="float64", **settings)
        expected = model.evaluate(EVENTS, rule=lexome.Top(2), learn=True).metrics()
        model.delete()
        assert_close([row[name] for name in METRICS], [expected[name] for name in METRICS])


def test_compare_continues_after_one_candidate_rejects_an_event(client):
    events = [*EVENTS[:200], (["c1"], {"O1": 2})]
    comparison = client.compare(events, [DIVERGING_CANDIDATE, "delta", "ndl"])
    diverging, logistic, ndl = comparison.table.to_dict("records")
    assert f"event {diverging['events'] + 1} was refused" in diverging["failure"]
    assert (
        comparison.curves.loc[comparison.curves["kind"] == DIVERGING_CANDIDATE, "events"].max()
        == diverging["events"]
        < 200
    )
    assert logistic["events"] == 200
    assert "event 201" in logistic["failure"]
    assert np.isnan(logistic["final_jaccard"])
    assert ndl["events"] == 201
    assert pandas.isna(ndl["failure"])
    assert_close(ndl["rms_error"], client.compare(events, "ndl").table["rms_error"], 1e-6)
    error_axes, _ = plots.comparison(comparison).axes
    assert [line.get_marker() for line in error_axes.lines] == ["x", "x", "None"]
    assert_close(
        error_axes.lines[2].get_ydata(), comparison.curves.loc[comparison.curves["kind"] == "ndl", "rms_error"]
    )


def test_axis_limits_exclude_an_unbounded_error(client):
    comparison = client.compare(EVENTS, ["hebb eta=5", "delta", "ndl"])
    errors = comparison.curves.set_index("kind")["rms_error"]
    assert comparison.span("rms_error") == (errors.min(), errors[["delta", "ndl"]].max())
    assert errors.max() > 100
    empty_comparison = client.compare([(["c"], {"O": 2})], "delta")
    assert empty_comparison.span("rms_error") == (0, 1)
    assert len(plots.comparison(empty_comparison, "jaccard").axes) == 1


def test_compare_continues_after_one_candidate_exceeds_the_memory_budget(start_server):
    events = [([f"c{index % 9}"], [f"O{index}-{suffix}" for suffix in range(100)]) for index in range(40)]
    with start_server(memory=60_000_000) as (_, client):
        kalman, without_d = client.compare(events, ["ndl d_rule=kalman", "ndl eta_d=0"]).table.to_dict("records")
    assert "memory" in kalman["failure"]
    assert 0 < kalman["events"] < without_d["events"] == 40


@pytest.mark.parametrize(
    ("kinds", "options", "message"),
    [
        (["ndl", "perceptron"], {}, "perceptron: kind must be 'ndl' or"),
        (["ndl", "delta hidden=3"], {}, "delta hidden=3: .* has no setting hidden"),
        (["backprop hidden=many"], {}, "hidden cannot be 'many'"),
        (["backprop speed=3"], {}, "there is no setting 'speed'"),
        (["backprop 100"], {}, "must be a kind and any settings"),
        (["eta=0.1"], {}, "must be a kind and any settings"),
        ([""], {}, "must be a kind and any settings"),
        ([{"kind": "ndl"}], {}, "must be a kind and any settings"),
        (["ndl eta=1 eta=2"], {}, "has eta twice"),
        (["ndl", " ndl"], {}, "among the kinds twice"),
        ([], {}, "no kinds"),
        (["ndl"], {"points": 0}, "points must be"),
    ],
)
def test_invalid_arguments_are_rejected_before_the_source_is_read(client, kinds, options, message):
    source = iter(EVENTS)
    with pytest.raises(lexome.InvalidInputError, match=message):
        client.compare(source, kinds, **options)
    assert next(source) == EVENTS[0]


@pytest.mark.parametrize(("events", "message"), [([], "no events"), ([*EVENTS, "oops"], "event 206: it must be")])
def test_invalid_source_raises_instead_of_failing_a_candidate(client, events, message):
    with pytest.raises(lexome.InvalidInputError, match=message):
        client.compare(events)


def test_async_compare_has_the_same_result_and_deletes_its_models_on_cancellation(client, server):
    async def generate_events_async(source_blocked=None):
        for event in EVENTS:
            yield event
        if source_blocked:
            source_blocked.set()
            await asyncio.Future()

    async def cancel_then_compare():
        source_blocked = asyncio.Event()
        async with lexome.aio.connect(server.address) as async_client:
            task = asyncio.create_task(async_client.compare(generate_events_async(source_blocked)))
            await source_blocked.wait()
            assert sum(name.startswith("compare-") for name in await async_client.models()) == 4
            task.cancel()
            await asyncio.wait([task])
            return await async_client.compare(generate_events_async(), ["delta"], dtype="float64")

    comparison = asyncio.run(cancel_then_compare())
    assert_close(comparison.curves["rms_error"], client.compare(EVENTS, "delta", dtype="float64").curves["rms_error"])
