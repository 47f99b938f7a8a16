"""Events and weights are exchanged with pyndl, and compared with pyndl's own results."""

import numpy as np
import pytest
import xarray
from pyndl import io, ndl, preprocess, wh

import lexome
from oracle import assert_close, generate_random_events

# Some of the events repeat a cue or an outcome.
EVENTS = [
    (cues + cues[:1] * (len(cues) > 3), outcomes + outcomes[:1] * (len(cues) == 2))
    for cues, outcomes in generate_random_events(np.random.default_rng(0), 300, 20, 12)
]
DOCUMENT_SEPARATOR = "---end.of.document---"
CORPUS_TEXT = (
    f"The dog saw the cat\nit ran\n{DOCUMENT_SEPARATOR}\nA b\n{DOCUMENT_SEPARATOR}\nno more words here at all\n"
)


@pytest.fixture(scope="module")
def event_paths(tmp_path_factory):
    """The paths of two files that pyndl wrote, with the first and the second half of EVENTS."""
    paths = [str(tmp_path_factory.mktemp("pyndl") / "events.tab.gz") for _ in range(2)]
    for path, events in zip(paths, [EVENTS[:150], EVENTS[150:]], strict=True):
        io.events_to_file(events, path)
    return paths


def assert_has_weights(model, expected_weights):
    outcomes, cues = (
        [str(label) for label in expected_weights[dimension].values] for dimension in expected_weights.dims
    )
    assert abs(expected_weights).max() > 0.01
    assert_close(model.weights(outcomes=outcomes, cues=cues), expected_weights, 1e-12)


def generate_vectors(label_prefix, label_count, side):
    """Return random vectors of shape (label_count, 4), with pyndl's dimension names for `side`: "cue" or "outcome"."""
    coordinates = {
        f"{side}s": [f"{label_prefix}{index}" for index in range(label_count)],
        f"{side}_vector_dimensions": list("wxyz"),
    }
    values = np.random.default_rng(label_count).normal(0, 0.3, (label_count, 4))
    return xarray.DataArray(values, coordinates, list(coordinates))


@pytest.mark.parametrize("duplicates", ["once", "count"])
def test_learning_continues_in_both_directions(client, create_model, event_paths, tmp_path, duplicates):
    def learn_with_pyndl(path, weights=None):
        return ndl.ndl(path, 0.2, (0.3, 0.1), 1.5, weights=weights, remove_duplicates=duplicates == "once", n_jobs=1)

    first_path, second_path = event_paths
    halfway_weights = learn_with_pyndl(first_path)
    final_weights = learn_with_pyndl(second_path, halfway_weights)
    model = create_model(alpha=0.2, betas=(0.3, 0.1), lambda_=1.5, duplicates=duplicates, eta_d=0.01)
    model.learn(lexome.read(first_path))
    assert_has_weights(model, halfway_weights)
    model.export(tmp_path / "lexome.h5")
    continued_weights = learn_with_pyndl(second_path, xarray.load_dataarray(tmp_path / "lexome.h5"))
    assert_close(continued_weights.loc[final_weights.outcomes, final_weights.cues], final_weights, 1e-12)

    halfway_weights.to_netcdf(tmp_path / "pyndl.nc")
    for suffix, source in ("file", tmp_path / "pyndl.nc"), ("array", halfway_weights.T):
        # The rates come from the attributes of the weights.
        imported_model = client.import_model(f"{model.name}-{suffix}", source, duplicates=duplicates)
        assert imported_model.learn(lexome.read(second_path)).events_seen == 300
        assert_has_weights(imported_model, final_weights)
    info = client.import_model(f"{model.name}-reimported", continued_weights, lambda_=1).info()
    assert info.events_seen == 300
    assert (info.settings.alpha, info.settings.betas, info.settings.lambda_) == (0.2, (0.3, 0.1), 1)


@pytest.mark.parametrize("duplicates", ["once", "count"])
@pytest.mark.parametrize("sides", [["cue"], ["outcome"], ["cue", "outcome"]], ids=" and ".join)
def test_widrow_hoff_variants_match_pyndl(client, create_model, event_paths, tmp_path, sides, duplicates):
    first_path, second_path = event_paths
    vectors_by_side = {"cue": generate_vectors("c", 21, "cue"), "outcome": generate_vectors("O", 13, "outcome")}
    vector_keywords = {f"{side}_vectors": vectors_by_side[side] for side in sides}
    pyndl_weights = wh.wh(first_path, 0.02, remove_duplicates=duplicates == "once", n_jobs=1, **vector_keywords)
    trained_model = create_model(eta=0.02, eta_d=0, duplicates=duplicates)
    trained_model.learn(lexome.with_vectors(lexome.read(first_path), duplicates=duplicates, **vector_keywords))
    assert_has_weights(trained_model, pyndl_weights)
    pyndl_weights.to_netcdf(tmp_path / "weights.nc")
    imported_model = client.import_model(f"{trained_model.name}-wh", tmp_path / "weights.nc", duplicates=duplicates)
    for model in trained_model, imported_model:
        model.learn(lexome.with_vectors(lexome.read(second_path), duplicates=duplicates, **vector_keywords))
    assert_has_weights(imported_model, trained_model.weights())


def test_label_without_a_vector_is_rejected(create_model):
    cue_vectors = generate_vectors("c", 2, "cue").to_pandas()
    with pytest.raises(lexome.InvalidInputError, match="event 2: the cue 'zz' has no vector"):
        create_model().learn(lexome.with_vectors([(["c0"], []), (["zz"], [])], cue_vectors=cue_vectors))


def test_import_drops_the_empty_label_and_uses_defaults_for_varying_rates(client, tmp_path):
    path = str(tmp_path / "events.tab.gz")
    io.events_to_file([(["a"], ["A"]), (["a", "b"], []), (["b"], ["B"])], path)
    pyndl_weights = ndl.ndl(path, 0.1, (1, 1), n_jobs=1)
    assert "" in pyndl_weights.outcomes
    assert_has_weights(client.import_model("without-empty", pyndl_weights), pyndl_weights.drop_sel(outcomes=""))
    varying_weights = pyndl_weights.assign_attrs(alpha="0.1 | varying", betas="(1, 1) | (0.1, 0.1)")
    assert client.import_model("varying", varying_weights).info().settings == lexome.Settings(dtype="float64")


@pytest.mark.parametrize(
    ("pyndl_options", "reader_options", "ngram_size"),
    [
        ({"event_options": (3,)}, {"unit": "window"}, 3),
        ({"event_options": (4,), "cue_structure": "bigrams_to_word"}, {"unit": "window", "window": 4}, 2),
        ({"event_options": (2,), "context_structure": "line"}, {"unit": "window", "window": 2, "context": "line"}, 3),
        ({"event_structure": "line", "context_structure": "line"}, {"unit": "line"}, 3),
        (
            {"event_structure": "word_to_word", "event_options": (2, 1), "cue_structure": "word_to_word"},
            {"unit": "neighbours", "before": 2, "after": 1},
            3,
        ),
    ],
)
def test_raw_text_gives_the_same_events_as_pyndl(tmp_path, pyndl_options, reader_options, ngram_size):
    text = CORPUS_TEXT.replace(f"{DOCUMENT_SEPARATOR}\n", "") if "context_structure" in pyndl_options else CORPUS_TEXT
    corpus_path = tmp_path / "corpus.txt"
    corpus_path.write_text(text)
    expected_events = []
    # pyndl joins documents across a separator on a line of its own, so each document is passed separately.
    for index, document in enumerate(text.split(DOCUMENT_SEPARATOR)):
        document_path = tmp_path / f"{index}.txt"
        document_path.write_text(document)
        preprocess.create_event_file(document_path, tmp_path / f"{index}.gz", lower_case=True, **pyndl_options)
        expected_events += io.events_from_file(tmp_path / f"{index}.gz")
    lexome.write(lexome.read(corpus_path, **reader_options), tmp_path / "lexome.tab.gz", ngrams=ngram_size)
    actual_events = io.events_from_file(tmp_path / "lexome.tab.gz")
    assert sort_labels(actual_events) == sort_labels(expected_events)


def sort_labels(events):
    return [(sorted(cues), sorted(outcomes)) for cues, outcomes in events]
