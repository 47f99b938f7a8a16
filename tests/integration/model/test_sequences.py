"""Sequences and their contexts in a recurrent model."""

import asyncio
import itertools
import json
import shutil

import grpc
import numpy as np
import pandas
import pytest
from typer.testing import CliRunner

import lexome
import lexome.aio
from connectionist_oracle import create_oracle, generate_events, get_all_weights, to_dense_vector
from lexome import Event
from lexome.cli import app
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub
from lexome_server.model import sequence_contexts
from scratch import create_model_factory

SRN_SETTINGS = {"kind": "srn", "hidden": 6, "dtype": "float64"}
EVENT_PAIRS = [tuple(event) for event in generate_events(5, 40)]


@pytest.fixture
def create_trained_model(client):
    with create_model_factory(client, **SRN_SETTINGS) as create:
        yield create


def has_equal_weights(model, other_model):
    weight_pairs = zip(get_all_weights(model), get_all_weights(other_model), strict=True)
    return all((weights == other_weights).all() for weights, other_weights in weight_pairs)


def add_sequence_name(name, pairs):
    return [Event(*pair, name) for pair in pairs]


def test_the_context_learns_agreement_only_within_the_window(create_trained_model):
    generator = np.random.default_rng(0)
    sentences = [
        (noun, "who", verb) for noun, verb in generator.choice([["boy", "runs"], ["boys", "run"]], 1500).tolist()
    ]
    events = [
        Event([word], [next_word], reset=word != "who")
        for words in sentences
        for word, next_word in itertools.pairwise(words)
    ]
    model = create_trained_model(events, window=1, hidden=50)
    singular, plural = (model.classify_sequence([[noun], ["who"]], rule=lexome.Top(3))[-1] for noun in ("boy", "boys"))
    assert singular.outcomes == plural.outcomes
    model.configure(window=2)
    model.learn(events)
    for noun, verb in ("boy", "runs"), ("boys", "run"):
        assert model.classify_sequence([[noun], ["who"]])[-1].outcomes == pytest.approx({verb: 1}, abs=0.1)


def test_only_a_named_sequence_continues_across_calls(create_trained_model):
    single_call_model = create_trained_model(EVENT_PAIRS)
    assert has_equal_weights(
        create_trained_model(add_sequence_name("s", EVENT_PAIRS[:9]), add_sequence_name("s", EVENT_PAIRS[9:])),
        single_call_model,
    )
    two_call_model = create_trained_model(EVENT_PAIRS[:9], EVENT_PAIRS[9:])
    assert not has_equal_weights(two_call_model, single_call_model)
    assert has_equal_weights(
        two_call_model, create_trained_model([*EVENT_PAIRS[:9], Event(*EVENT_PAIRS[9], reset=True), *EVENT_PAIRS[10:]])
    )
    assert has_equal_weights(
        create_trained_model(EVENT_PAIRS[:9], [Event(*EVENT_PAIRS[9], "s"), *EVENT_PAIRS[10:]]),
        create_trained_model(
            add_sequence_name("a", EVENT_PAIRS[:9]), add_sequence_name("b", EVENT_PAIRS[9:10]), EVENT_PAIRS[10:]
        ),
    )


def test_interleaved_streams_have_separate_contexts(create_trained_model):
    model = create_trained_model()

    def iter_events():
        yield from EVENT_PAIRS[:10]
        model.learn(EVENT_PAIRS[10:20])
        yield from EVENT_PAIRS[20:]

    model.learn(iter_events())
    assert has_equal_weights(
        model,
        create_trained_model(
            add_sequence_name("a", EVENT_PAIRS[:10])
            + add_sequence_name("b", EVENT_PAIRS[10:20])
            + add_sequence_name("a", EVENT_PAIRS[20:])
        ),
    )


def test_a_default_sequence_survives_a_crash_and_a_restart(start_server, create_trained_model, tmp_path):
    def send_events(server, start, stop):
        events = [
            pb.Event(cues=cues, cue_values=cues.values(), outcomes=outcomes, outcome_values=outcomes.values())
            for cues, outcomes in EVENT_PAIRS
        ]
        request = pb.LearnRequest(
            model="m", id=pb.RequestId(producer="p", number=1), sequence=start, batch={"events": events[start:stop]}
        )
        with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
            assert list(LexomeStub(channel).Learn(iter([request])))[-1].learned == stop

    with start_server() as (server, client):
        client.create("m", **SRN_SETTINGS)
        send_events(server, 0, 15)
        shutil.copytree(tmp_path / "data/models", tmp_path / "crashed/models")
    with start_server(tmp_path / "crashed") as (server, _):
        send_events(server, 10, 30)
    with start_server(tmp_path / "crashed") as (server, client):
        send_events(server, 30, 40)
        assert has_equal_weights(client.model("m"), create_trained_model(EVENT_PAIRS))


def test_queries_continue_across_batches_without_changing_stored_contexts(create_trained_model):
    events = generate_events(6, 60)
    query_events = events * 90
    model = create_trained_model(events, window=7)
    oracle = create_oracle(model.info().settings, events)
    oracle.learn_events(events)
    hidden, scores = oracle.compute_activations(query_events)
    errors = np.linalg.norm(
        scores - [to_dense_vector(event.outcomes, oracle.outcomes) for event in query_events], axis=1
    )
    np.testing.assert_allclose(model.evaluate(query_events, per_event=True).rows["rms_error"], errors, atol=1e-10)
    np.testing.assert_allclose(model.hidden(query_events), hidden, atol=1e-10)
    top_scores = [max(result.outcomes.values()) for result in model.classify_sequence(query_events, rule=lexome.Top(1))]
    np.testing.assert_allclose(top_scores, scores.max(axis=1), atol=1e-10)
    assert (
        next(model.classify_many([["c0"]] * 2)) == list(model.classify_many([["c0"]] * 2))[1] == model.classify(["c0"])
    )
    model.learn(events)
    assert has_equal_weights(model, create_trained_model(events, events, window=7))


def test_measures_during_learning_use_the_current_context(create_trained_model):
    events = [([f"c{index % 3}"], [f"O{index % 2}"]) for index in range(12)]
    model = create_trained_model(events)
    model.configure(eta=0)
    assert model.measures(events, learn=True)["prediction"].tolist() == model.measures(events)["prediction"].tolist()


def test_a_named_sequence_is_never_evicted(create_trained_model):
    first_events = add_sequence_name("first", [(["a"], ["B"])] * 8)
    other_events = [Event(["b"], ["B"], f"other-{index}") for index in range(13_000)]
    model = create_trained_model(other_events[:1])
    model.configure(eta=0)
    model.learn(first_events[:4] + other_events)
    model.checkpoint("c")
    model.learn(other_events[:1])
    model.restore("c")
    expected = model.measures(first_events)["activation_diversity_l1"]
    assert (
        model.measures(first_events[:4] + other_events + first_events[4:])["activation_diversity_l1"].iloc[-1]
        == expected.iloc[-1]
    )
    assert model.measures(first_events[4:], learn=True)["activation_diversity_l1"].tolist() == expected[4:].tolist()


def test_a_new_sequence_name_is_rejected_at_the_context_limit(create_trained_model, monkeypatch):
    monkeypatch.setattr(
        sequence_contexts,
        "MAX_CONTEXT_BYTES",
        2 * sequence_contexts.SequenceContexts(6, "float64").get_memory_bytes(1),
    )
    model = create_trained_model()
    events = [Event(*pair, name) for pair, name in zip(EVENT_PAIRS, ["a", "b", "", "a", "c"], strict=False)]
    with pytest.raises(lexome.ExhaustedError, match=r"event 5 .* 2 named sequences") as raised:
        model.learn(events)
    assert raised.value.learned == model.learn(events[:4]).learned == 4
    with pytest.raises(lexome.ExhaustedError, match="2 named sequences"):
        model.evaluate(events)


@pytest.mark.parametrize("event", [Event(["a"], [], "s" * 129), Event(["a"], [], "\0"), Event(["a"], reset="no")])
def test_an_invalid_sequence_is_rejected_after_the_preceding_events_are_learned(create_trained_model, event):
    with pytest.raises(lexome.InvalidInputError, match=r"event 2: (sequence|reset)") as raised:
        create_trained_model([EVENT_PAIRS[0], event])
    assert raised.value.learned == 1


def test_files_and_dataframes_provide_sequence_names(tmp_path):
    expected = [Event(["a"], ["B"], "1", True), Event(["b"], ["C"], "1"), (["c"], ["D"])]
    table_path = tmp_path / "events.csv"
    table_path.write_text("Cues,Outcomes,Sequence,Reset\na,B,1,TRUE\nb,C,1,0\nc,D,,\n")
    assert list(lexome.read(table_path)) == expected
    assert list(lexome.read(pandas.read_csv(table_path, true_values=["TRUE"], false_values=["0"]))) == expected
    json_path = tmp_path / "events.jsonl"
    lexome.write(expected, json_path)
    assert list(lexome.read(json_path, epochs=2, min_count=1)) == expected * 2
    with pytest.raises(lexome.InvalidInputError, match="no values or sequences"):
        lexome.write(expected, tmp_path / "events.tab")
    with pytest.raises(lexome.InvalidInputError, match="shuffle would reorder"):
        list(lexome.read(table_path, shuffle=1))


def test_the_asyncio_client_supports_sequences(server, create_trained_model):
    events = generate_events(8, 30)
    model = create_trained_model()

    async def iter_events():
        for event in events:
            yield event

    async def learn_and_query():
        async with lexome.aio.connect(server.address) as client:
            async_model = await client.model(model.name)
            await async_model.learn(iter_events())
            return await async_model.classify_sequence(iter_events()), await async_model.hidden(iter_events())

    results, hidden = asyncio.run(learn_and_query())
    assert has_equal_weights(model, create_trained_model(events))
    assert results == model.classify_sequence(events)
    assert hidden.equals(model.hidden(events))


def test_the_cli_supports_recurrent_models(server, client, create_trained_model, tmp_path):
    def run_cli(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "-m", "from-cli", "--server", server.address, "--json"])
        if result.exception:
            raise result.exception
        return json.loads(result.stdout.splitlines()[-1])  # the server in this process logs there too

    events = generate_events(9, 30)
    path = tmp_path / "events.jsonl"
    lexome.write(events, path)
    receipt = run_cli("learn", path, "--kind", "srn", "--hidden", "2,6,2", "--memory-window", 3, "--dtype", "float64")
    reference_model = create_trained_model(hidden=[2, 6, 2], window=3)
    assert receipt["rms_error"] == pytest.approx(reference_model.learn(events).rms_error)
    settings = run_cli("configure", "--memory-window", 0)["settings"]
    assert (settings["window"], settings["recurrent"], "eta_d" in settings) == (0, 1, False)
    assert (
        run_cli("hidden", path, "--layer", 0)["values"]
        == client.model("from-cli").hidden(events, layer=0).values.tolist()
    )
    assert run_cli("weights", "--layer", -1)["values"] == reference_model.weights(layer=-1).values.tolist()
    with pytest.raises(lexome.InvalidInputError, match="is of the kind srn"):
        run_cli("learn", path, "--kind", "hebb")


def test_an_event_without_cues_is_classified_from_the_context(client):
    model = client.create("delay", kind="srn", hidden=8, eta=0.5)
    trials = [
        lexome.Event(["a"], ["A"], reset=True),
        ([], ["WAS_A"]),
        lexome.Event(["b"], ["B"], reset=True),
        ([], ["WAS_B"]),
    ]
    model.learn(trials * 500)
    assert [list(result.outcomes) for result in model.classify_sequence([["b"], []])] == [["B"], ["WAS_B"]]
    assert model.evaluate(trials).jaccard == 1


def test_unrelated_sequence_and_reset_columns_can_be_ignored(tmp_path, create_model):
    path = tmp_path / "trials.csv"
    path.write_text("cues,outcomes,sequence,reset\na,A,1.0,1.0\nb,B,1,\n")
    assert list(lexome.read(path)) == [lexome.Event(["a"], ["A"], "1", True), lexome.Event(["b"], ["B"], "1", False)]
    with pytest.raises(lexome.InvalidInputError, match="ignore_sequences"):
        list(lexome.read(path, shuffle=1))
    path.write_text("cues,outcomes,sequence,reset\na,A,0.5,early\n")
    with pytest.raises(lexome.InvalidInputError, match="ignore_sequences"):
        list(lexome.read(path))
    for source in path, pandas.read_csv(path):
        assert list(lexome.read(source, ignore_sequences=True, shuffle=1)) == [(["a"], ["A"])]
    measures = create_model().measures(pandas.DataFrame({"word": ["dog"], "reset": ["early"], "sequence": ["x" * 200]}))
    assert measures["reset"].tolist() == ["early"]
