"""The setting `outcomes`, which restricts a model to a subset of the outcomes in its events."""

import pytest

import lexome
from oracle import Oracle, assert_close
from trained_models import ANALYSIS_RATE, train_analysis_model

pytestmark = pytest.mark.backend


def test_subset_has_same_rows_of_w_and_its_own_d(create_model):
    full_model, _, events = train_analysis_model(create_model)
    subset = ["O1", "O7", "O30"]
    model = create_model(eta=ANALYSIS_RATE, eta_d=ANALYSIS_RATE, outcomes=iter([*subset, "unused"]))
    assert model.learn(events).learned == 400
    assert_close(model.weights(outcomes=subset), full_model.weights(outcomes=subset))
    filtered_events = [(cues, [label for label in outcomes if label in subset]) for cues, outcomes in events]
    Oracle(filtered_events, ANALYSIS_RATE, ANALYSIS_RATE).learn(filtered_events).assert_matches(model)
    assert model.evaluate(events) == model.evaluate(filtered_events)
    model.solve(events)
    assert set(model.weights(solved=True).outcomes.values) == set(subset)
    with pytest.raises(lexome.InvalidInputError, match="fixed"):
        model.configure(outcomes=["O1"])
    with pytest.raises(lexome.InvalidInputError, match="empty"):
        create_model(outcomes=[])
