"""The memory budget, as clients of a real server see it."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import lexome
from lexome_server.model.producer_table import ProducerProgress
from lexome_server.registry.model_loader import ModelLoader
from oracle import assert_close, parse_events


def test_forks_are_independent(create_model):
    parent = create_model()
    parent.learn(parse_events("a -> A"))
    fork = parent.fork(f"{parent.name}-copy")
    fork.learn(parse_events("a -> B"))
    assert_close(parent.weights(), [[0.1]])
    assert_close(fork.weights(), [[0.09], [0.1]])
    with pytest.raises(lexome.AlreadyExistsError):
        parent.fork(fork.name)


def test_100_forks_learn_correctly_when_only_5_fit_in_memory(start_server):
    with start_server(memory=12 * 10**6) as (server, client), ThreadPoolExecutor(8) as executor:
        parent = client.create("base", eta=0.1, dtype="float64")
        parent.learn(parse_events("a -> A"))

        def learn_and_classify(fork_index):
            model = client.model(f"p{fork_index}")
            model.learn(parse_events("a -> A") * fork_index)
            assert server.registry.budget.get_used_bytes() <= 12 * 10**6
            return model.classify(["a"], scores="activation", rule=lexome.Top(1)).outcomes["A"]

        list(executor.map(parent.fork, [f"p{index}" for index in range(100)]))
        for pass_count in 1, 2:
            expected_scores = [1 - 0.9 ** (1 + pass_count * index) for index in range(100)]
            assert_close(list(executor.map(learn_and_classify, range(100))), expected_scores)
        assert sum(loader.model is not None for loader in server.registry.loaders.values()) <= 5


def test_models_that_fit_only_separately_can_grow_concurrently(start_server):
    events = [([f"c{index % 600}"], [f"O{index}"]) for index in range(1000)]
    with start_server(memory=40 * 10**6) as (_, client), ThreadPoolExecutor(8) as executor:
        models = [client.create(f"m{index}") for index in range(8)]
        receipts = executor.map(lambda model: model.learn(events), models)
        assert [receipt.events_seen for receipt in receipts] == [1000] * 8
        assert 8 * models[0].info().memory > 2 * 40 * 10**6


def test_idle_stream_does_not_pin_its_model(start_server):
    with start_server(memory=3 * 10**6) as (server, client):
        model = client.create("m", eta=0.1, dtype="float64")

        def generate_events():
            yield from parse_events("a -> A")
            model.info()
            client.create("other")
            assert server.registry.loaders["m"].model is None
            yield from parse_events("a -> A")

        model.learn(generate_events())
        assert_close(model.weights(), [[0.19]])


def test_growth_is_rejected_at_the_first_event_that_does_not_fit(start_server):
    events = [(["a"], [f"O{index}"]) for index in range(5000)]
    expected_message = r"event \d+ .* needs 3\d\.\d MB .* 30\.0 MB.*eta_d=0"
    with start_server(memory=30 * 10**6) as (_, client):
        outcome_counts = []
        for name, first_call_size in ("one-call", 0), ("two-calls", 777):
            model = client.create(name)
            model.learn(events[:first_call_size])
            with pytest.raises(lexome.ExhaustedError, match=expected_message) as error_info:
                model.learn(events[first_call_size:])
            info = model.info()
            assert info.outcome_count == info.events_seen == first_call_size + error_info.value.learned
            assert 25 * 10**6 < info.memory <= 30 * 10**6
            assert model.learn(events[:1]).learned == 1
            outcome_counts.append(info.outcome_count)
        assert outcome_counts[0] == outcome_counts[1]
    with start_server(memory=10 * 10**6) as (_, client), pytest.raises(lexome.ExhaustedError, match="--memory"):
        client.model("one-call").info()


def test_d_of_more_than_2_to_the_32_elements_is_rejected_without_any_change(start_server):
    with start_server(memory=10**9) as (_, client):
        model = client.create("m", eta_d=0)
        model.learn((["a"], [f"O{event_index}-{index}" for index in range(1000)]) for event_index in range(66))
        expected_info = model.configure(eta_d=0.001)
        with pytest.raises(lexome.ExhaustedError, match=r"needs 1\d\.\d GB"):
            model.learn(parse_events("b -> B"))
        assert model.info() == expected_info


@pytest.mark.parametrize("eta_d", [0, 0.001])
def test_estimate_matches_the_learned_model(client, create_model, eta_d):
    events = [([f"c{index % 300}", "always"], [f"O{index}"]) for index in range(1500)]
    estimate = client.estimate(events, eta_d=eta_d, dtype="float64")
    model = create_model(eta=0.001, eta_d=eta_d)
    model.learn(events)
    assert (estimate.events, estimate.cue_count, estimate.outcome_count) == (1500, 301, 1500)
    assert estimate.memory == pytest.approx(model.info().memory, rel=0.02)
    assert estimate.checkpoint_size == pytest.approx(model.checkpoint("x").size, rel=0.02)
    assert estimate.seconds > 0


def test_contexts_count_against_the_budget_in_learning_and_in_loading(start_server):
    events = [lexome.Event(["a"], ["B"], f"s{index}") for index in range(40_000)]
    with start_server(memory=15 * 10**6) as (_, client):
        with pytest.raises(lexome.ExhaustedError, match="--memory") as error_info:
            client.create("m", kind="srn", hidden=4).learn(events)
        assert 20_000 < error_info.value.learned < 30_000
    with start_server(memory=10 * 10**6) as (_, client), pytest.raises(lexome.ExhaustedError, match="--memory"):
        client.model("m").info()
    with start_server(memory=15 * 10**6) as (_, client):
        assert client.model("m").info().events_seen == error_info.value.learned


def test_large_settings_count_against_the_budget(start_server):
    alphas = {f"cue-{index}": 0.1 for index in range(30_000)}
    with start_server(memory=6 * 10**6) as (server, client):
        with pytest.raises(lexome.ExhaustedError, match="--memory"):
            client.create("alphas", cue_alphas=alphas)
        with pytest.raises(lexome.ExhaustedError, match="--memory"):
            client.create("outcomes", outcomes=list(alphas))
        model = client.create("m")
        empty_bytes = model.info().memory
        with pytest.raises(lexome.ExhaustedError, match="--memory"):
            model.configure(cue_alphas=alphas)
        assert (client.models(), model.info().settings.cue_alphas) == (["m"], {})
        model.configure(cue_alphas=dict(islice(alphas.items(), 10_000)))
        assert server.registry.budget.get_used_bytes() == model.info().memory > empty_bytes + 10_000 * 100


def test_producers_count_against_the_budget(server, create_model):
    model = create_model()
    empty_bytes = model.info().memory
    loader = server.registry.loaders[model.name]
    state = loader.model.state
    for index in range(10_000):
        state.producers.record_progress(f"producer-{index}", ProducerProgress(1, state.lineage))
    model.learn(parse_events("a -> A"))
    assert loader.reservation.size_bytes > empty_bytes + 10_000 * 300


def test_error_explains_why_an_oversized_model_with_an_unsaved_log_must_be_loaded(start_server, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, start_server() as (_, client):
        patch.setattr(ModelLoader, "close", lambda loader: loader.unload(save=False))  # leaves the files of a crash
        for name in "exported", "restored":
            model = client.create(name)
            model.checkpoint("empty")
            model.learn([(["a"], [f"O{index}" for index in range(1500)])])
    expected_message = r"only in its log.*larger --memory.*discard=True.*needs [\d.]+ MB"
    with start_server(memory=5 * 10**6) as (_, client):
        with pytest.raises(lexome.ExhaustedError, match=expected_message):
            client.model("exported").export(tmp_path / "model.h5")
        with pytest.raises(lexome.ExhaustedError, match=expected_message):
            client.model("restored").restore("empty")
        assert client.model("restored").restore("empty", discard=True).events_seen == 0
    with start_server() as (server, _):
        server.registry.load_all(lambda: False)
    with start_server(memory=5 * 10**6) as (_, client):
        client.model("exported").export(tmp_path / "model.h5")
    assert (tmp_path / "model.h5").stat().st_size > 5 * 10**6
