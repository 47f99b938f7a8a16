"""Learning curves of scores and weights."""

import numpy as np
import pytest

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from oracle import Oracle, assert_close, generate_random_events, parse_events
from trained_models import LEARNER_SCORE_TYPES

pytestmark = pytest.mark.backend


def test_curves_match_oracle_at_every_point(create_model):
    events = generate_random_events(np.random.default_rng(0), 95, 10, 12)
    model = create_model()
    inputs_by_name = {"c0_c1": ["c0", "c1"], "c2=0.5": {"c2": 0.5}}
    outcomes = ["O0", "O9"]
    curves = model.watch(
        events, inputs=list(inputs_by_name.values()), cues=["c1", "unknown"], outcomes=outcomes, every=10
    )
    assert curves["events_seen"].unique().tolist() == [*range(0, 95, 10), 95]
    values = curves.set_index(["events_seen", "input", "outcome", "scores"])["value"]
    for event_count in curves["events_seen"].unique():
        oracle = Oracle(events).learn(events[:event_count])
        for outcome in outcomes:
            for name, cues in inputs_by_name.items():
                assert_close(
                    [values[event_count, name, outcome, score_type] for score_type in LEARNER_SCORE_TYPES],
                    [oracle.scores(cues, score_type)[outcome] for score_type in LEARNER_SCORE_TYPES],
                )
            assert_close(values[event_count, "c1", outcome, "weight"], oracle.scores(["c1"], "activation")[outcome])
            assert np.isnan(values[event_count, "unknown", outcome, "weight"])
    oracle.assert_matches(model)


@pytest.mark.parametrize("options", [{"every": 0}, {"every": -1}, {"outcomes": []}, {"cues": []}, {"scores": "best"}])
def test_watch_with_invalid_options_learns_nothing(create_model, options):
    model = create_model()
    with pytest.raises(lexome.InvalidInputError):
        model.watch(parse_events("a -> A"), **{"outcomes": ["A"], "cues": ["a"]} | options)
    assert model.info().events_seen == 0


def test_large_tables_fit_default_grpc_message_limit(stub, create_model):
    model = create_model(eta_d=0)
    long_label = "é" * 2000
    model.learn([(["a"], [long_label])])
    batch = pb.Batch(events=[pb.Event(cues=["a"], outcomes=["A"])] * 2000)
    watch = pb.Watch(cues=["a"], outcomes=[long_label], every=1)
    reports = list(stub.Observe(iter([pb.ObserveRequest(model=model.name, batch=batch, watch=watch)])))
    assert sum(len(report.rows.columns[0].counts.cells) for report in reports if report.HasField("rows")) == 2001
    request = pb.EvaluateRequest(model=model.name, batch=batch, last=True, test=pb.Test(per_event=True))
    assert any(report.evaluations for report in stub.Evaluate(iter([request])))
