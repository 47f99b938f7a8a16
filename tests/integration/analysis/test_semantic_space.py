"""Queries on the semantic space, compared with the oracle's complete matrix of scores."""

from typing import NamedTuple

import numpy as np
import pandas
import pytest

import lexome
from lexome_server.analysis import semantic_space
from lexome_server.numerics import correlation
from oracle import Oracle, assert_close, generate_random_events

pytestmark = pytest.mark.backend


class SpaceCase(NamedTuple):
    space: lexome.Space
    expected_vectors: pandas.DataFrame
    expected_correlations: pandas.DataFrame
    tolerance: float


@pytest.fixture(scope="module", params=["float64", "float32"])
def space_case(request, create_model):
    """The model also has the outcome CONSTANT, whose scores are always 0, and which the expected values lack."""
    events = generate_random_events(np.random.default_rng(5), 2500, 15, 40)
    oracle = Oracle(events, 0.02, 0.02).learn(events)
    model = create_model(eta=0.02, eta_d=0.02, dtype=request.param)
    model.learn([*events, ([], ["CONSTANT"])])
    cue_matrix, _ = oracle.stack_events(events)
    predictions = oracle.reference.compute_prediction(cue_matrix)
    return SpaceCase(
        space=model.space(iter(events)),
        expected_vectors=pandas.DataFrame(predictions, oracle.outcomes),
        expected_correlations=pandas.DataFrame(np.corrcoef(predictions), oracle.outcomes, oracle.outcomes),
        tolerance=1e-10 if request.param == "float64" else 1e-4,
    )


def test_similarity_of_pairs_is_their_correlation(space_case):
    space, _, expected, tolerance = space_case
    table = space.similarity([("O1", "O2"), ("O30", "O30"), ("O1", "unknown"), ("CONSTANT", "O1")])
    assert_close(table["correlation"], [expected.loc["O1", "O2"], 1, np.nan, np.nan], tolerance)
    ratings = pandas.DataFrame({"word1": ["x"], "word2": ["y"], "Lemma1": ["O3"], "Lemma2": ["O4"], "rating": [5]})
    assert_close(space.similarity(ratings)[["rating", "correlation"]], [[5, expected.loc["O3", "O4"]]], tolerance)
    assert space.similarity([]).empty
    assert space.similarity([("x", "y")])["correlation"].isna().all()


def test_correlation_matrices_and_neighbours_are_correct_over_several_passes(space_case, monkeypatch):
    space, _, expected, tolerance = space_case
    monkeypatch.setattr(semantic_space, "_MAX_CORRELATIONS_PER_PASS", 500)
    assert_close(space.correlations(expected.index), expected, tolerance)
    row_labels = ["O7", "O2"]
    column_labels = ["O1", "O7", "O3"]
    assert_close(space.correlations(row_labels, column_labels), expected.loc[row_labels, column_labels], tolerance)
    table = space.neighbours(k=3)
    for outcome in expected.index:
        expected_neighbours = expected[outcome].drop(outcome).nlargest(3)
        rows = table[table["outcome"] == outcome]
        assert rows["neighbour"].tolist() == expected_neighbours.index.tolist()
        assert rows["rank"].tolist() == [1, 2, 3]
        assert_close(rows["correlation"], expected_neighbours, tolerance)
    assert "CONSTANT" not in {*table["outcome"], *space.neighbours("O1", k=100)["neighbour"]}
    with pytest.raises(lexome.NotFoundError, match="never-learned"):
        space.neighbours(["never-learned"])


@pytest.mark.parametrize("max_column_count", [0, 1024], ids=["iterative", "full matrix"])
def test_vectors_are_scores_or_principal_components(space_case, max_column_count, monkeypatch):
    space, expected_vectors, expected_correlations, tolerance = space_case
    monkeypatch.setattr(correlation, "_MAX_COLUMNS_FOR_FULL_MATRIX", max_column_count)
    assert_close(space.vectors(["O9", "O0"]), expected_vectors.loc[["O9", "O0"]], tolerance)

    reduced_vectors = space.vectors(dimensions=20)  # there are 16 cues, which bounds the rank
    assert reduced_vectors.dims == ("outcomes", "dimensions")
    assert not reduced_vectors.sel(outcomes="CONSTANT").any()
    varying_vectors = reduced_vectors.sel(outcomes=list(expected_correlations.index)).values
    assert_close(varying_vectors @ varying_vectors.T, expected_correlations, tolerance)

    eigenvalues, eigenvectors = np.linalg.eigh(expected_correlations)
    expected_components = (eigenvectors * np.sqrt(abs(eigenvalues)))[:, [-1, -2]]
    components = space.vectors(expected_correlations.index, dimensions=2)
    assert_close(abs(components), abs(expected_components), 10 * tolerance)
    with pytest.raises(lexome.InvalidInputError, match="dimensions"):
        space.vectors()
