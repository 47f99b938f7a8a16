"""Selecting the largest weights, and the accuracy that they achieve alone."""

import numpy as np
import pytest

import lexome
from oracle import assert_close
from trained_models import train_analysis_model

pytestmark = pytest.mark.backend


@pytest.fixture(scope="module")
def trained(create_model):
    return train_analysis_model(create_model)


def test_pruned_accuracy_equals_that_of_imported_sparse_weights(client, trained, tmp_path):
    model, _, events = trained
    weights = model.weights()
    rule = lexome.Cutoff(0.15)
    pruned = model.prune(events, threshold=0.05, rule=rule)
    sparse_weights = weights.where(abs(weights) > 0.05, 0)
    assert (pruned.kept, pruned.total) == (np.count_nonzero(sparse_weights), weights.size)
    matrix, outcomes, cues = pruned.to_scipy()
    assert_close(matrix.toarray(), sparse_weights.sel(outcomes=outcomes, cues=cues))
    sparse_weights.to_netcdf(tmp_path / "sparse.nc")
    expected = client.import_model("sparse", tmp_path / "sparse.nc").evaluate(events, rule=rule)
    assert pruned.evaluations["pruned"].jaccard == expected.jaccard
    assert pruned.evaluations["pruned"].intruders == expected.intruders
    assert pruned.jaccard_lost == model.evaluate(events, scores="activation", rule=rule).jaccard - expected.jaccard != 0


def test_keep_selects_weights_of_largest_magnitude(trained):
    pruned = trained.model.prune(keep=7)
    magnitudes = np.sort(abs(trained.model.weights().values).ravel())
    assert_close(np.sort(pruned.weights["weight"].abs()), magnitudes[-7:])
    assert pruned.jaccard_lost is None


def test_table_without_kept_weights_has_all_columns(trained):
    assert trained.model.prune(threshold=9).weights.columns.tolist() == ["outcome", "cue", "weight"]
