"""The measures of events, with and without learning, compared with loops over the oracle."""

import queue

import grpc
import numpy as np
import pandas
import pytest

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub
from oracle import Oracle, assert_close, parse_events
from processes import start_server_process, wait_until
from trained_models import ANALYSIS_RATE, LEARNER_SCORE_TYPES, train_analysis_model

pytestmark = pytest.mark.backend


@pytest.fixture(scope="module")
def trained(create_model):
    return train_analysis_model(create_model)


def compute_expected_rows(oracle, cues, true_outcomes):
    """Return a dict of measures for each of an event's outcomes."""
    rows = []
    for outcome in true_outcomes:
        weights = oracle.reference.W[oracle.outcomes.index(outcome)]
        row = {"prior_l1": np.abs(weights).sum(), "prior_l2": np.linalg.norm(weights)}
        for score_type in LEARNER_SCORE_TYPES:
            scores = pandas.Series(oracle.scores(cues, score_type))
            row[score_type] = scores[outcome]
            row[f"{score_type}_rank"] = (scores >= scores[outcome]).sum()
            row[f"{score_type}_intruders"] = (scores.drop(true_outcomes) >= scores[outcome]).sum()
            row[f"{score_type}_diversity_l1"] = scores.abs().sum()
            row[f"{score_type}_diversity_l2"] = np.linalg.norm(scores)
        rows.append(row)
    return rows


def test_measures_match_oracle(trained):
    model, oracle, events = trained
    expected = pandas.DataFrame(row for event in events for row in compute_expected_rows(oracle, *event))
    rows = model.measures(events)
    assert_close(rows[expected.columns], expected)
    assert rows["outcome"].tolist() == [outcome for _, outcomes in events for outcome in outcomes]
    assert rows.attrs["events_seen"] == 400


def test_measures_of_dataframe_keep_its_columns_and_index(create_model):
    model = create_model(eta_d=0)
    model.learn([("dog", ["dog"]), ("null", ["null"])])
    items = pandas.DataFrame({"word": ["null", "dogs", "dog"], "rt": [1, 2, 3], "activation": list("xyz")}, [7, 8, 9])
    rows = model.measures(items)
    assert rows[["word", "rt", "activation_given"]].values.tolist() == items.values.tolist()
    assert rows.index.tolist() == [7, 8, 9]
    assert_close(
        rows[["activation", "activation_diversity_l1", "unknown_cues"]],
        [[0.4, 0.4, 0], [np.nan, 0.2, 2], [0.3, 0.3, 0]],
    )
    assert model.measures(["dog", "null"])["word"].tolist() == ["dog", "null"]
    nonword_rows = model.measures(pandas.DataFrame({"word": ["dogs"], "outcome": [None]}))
    assert nonword_rows["outcome"].isna().all()
    assert nonword_rows["prediction_diversity_l2"].item() == pytest.approx(0.2)
    assert model.measures([]).empty
    with pytest.raises(lexome.InvalidInputError, match="keep_default_na"):
        model.measures(pandas.DataFrame({"word": ["dog", np.nan]}))


def test_each_participant_learns_trial_by_trial_on_own_fork(client, trained):
    model, _, events = trained
    trials = pandas.DataFrame(events[:30], columns=["cues", "outcomes"]).assign(participant=[1, 2, 2] * 10)
    initial_model_names = client.models()
    initial_info = model.info()
    rows = model.measures(trials, learn=True, by="participant")
    oracles = {participant: Oracle(events, ANALYSIS_RATE, ANALYSIS_RATE).learn(events) for participant in (1, 2)}
    expected_rows = []
    for cues, outcomes, participant in trials.values:
        expected_rows += compute_expected_rows(oracles[participant], cues, outcomes)
        oracles[participant].learn([(cues, outcomes)])
    expected = pandas.DataFrame(expected_rows)
    assert_close(rows[expected.columns], expected)
    assert (rows["event"] == rows.index + 1).all()
    assert (client.models(), model.info()) == (initial_model_names, initial_info)


def test_error_during_learning_has_rows_of_learned_events(create_model):
    model = create_model()
    with pytest.raises(lexome.InvalidInputError, match="event 3") as error:
        model.measures([*parse_events("a -> A", "a -> A"), (["a"], [""])], learn=True)
    assert error.value.learned == model.info().events_seen == 2
    assert_close(error.value.rows["activation"], [np.nan, 0.1])
    for analyze in model.evaluate, model.measures:
        with pytest.raises(lexome.NotFoundError):
            analyze(parse_events("a -> A"), scores="solved", learn=True)
    assert model.info().events_seen == 2


def test_interrupt_during_learning_has_rows_of_learned_events(create_model):
    model = create_model()

    def iter_events():
        yield from parse_events("a -> A", "a -> A")
        model.info()  # waits until they are learned
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as error:
        model.measures(iter_events(), learn=True)
    assert (error.value.learned, len(error.value.rows)) == (2, 2)


def test_temporary_fork_is_deleted_after_cancellation_or_restart(tmp_path):
    def count_forks():
        return len(list(tmp_path.glob("**/lexome-temporary-*")))

    def start_call_on_fork(channel, client):
        requests = queue.SimpleQueue()
        requests.put(pb.ObserveRequest(model="m", on_copy=True, measures=pb.Measures()))
        call = LexomeStub(channel).Observe(iter(requests.get, None))
        next(call)
        assert count_forks() == 1
        assert client.models() == ["m"]
        return call

    with (
        start_server_process(tmp_path) as (process, address),
        lexome.connect(address) as client,
        grpc.insecure_channel(address) as channel,
    ):
        client.create("m")
        start_call_on_fork(channel, client).cancel()
        wait_until(lambda: count_forks() == 0)
        call = start_call_on_fork(channel, client)
        process.kill()
        assert call.code() == grpc.StatusCode.UNAVAILABLE
    with start_server_process(tmp_path) as (_, address), lexome.connect(address) as client:
        wait_until(lambda: count_forks() == 0)
        with pytest.raises(lexome.InvalidInputError, match="reserved for the server"):
            client.create("lexome-temporary-user")
