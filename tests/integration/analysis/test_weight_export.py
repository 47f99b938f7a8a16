"""Reading submatrices of W and D."""

import numpy as np
import pytest

import lexome
from oracle import assert_close
from trained_models import train_query_model

pytestmark = pytest.mark.backend


def test_submatrices_keep_requested_label_order(create_model):
    model, oracle, _ = train_query_model(create_model)
    outcome_ids = [70, 2, 70]
    cue_ids = [5, 0]
    outcomes = [oracle.outcomes[outcome_id] for outcome_id in outcome_ids]
    cues = [oracle.cues[cue_id] for cue_id in cue_ids]
    weights = model.weights(outcomes=outcomes, cues=cues)
    assert (weights.outcomes.values.tolist(), weights.cues.values.tolist()) == (outcomes, cues)
    assert_close(weights, oracle.reference.W[np.ix_(outcome_ids, cue_ids)])
    assert_close(model.decision(inputs=outcomes), oracle.reference.D[:, outcome_ids])
    assert model.weights(cues=[]).shape == (len(oracle.outcomes), 0)
    with pytest.raises(lexome.NotFoundError, match="no cue 'zz'"):
        model.weights(cues=["c1", "zz"])


def test_matrix_larger_than_one_message_is_complete(create_model):
    model = create_model(eta=0.0005, eta_d=0)
    cues = {f"c{index}": 1 + index / 1000 for index in range(1000)}
    outcomes = {f"O{index}": index + 1 for index in range(900)}
    model.learn([(cues, outcomes)])
    assert_close(model.weights(), 0.0005 * np.outer(np.arange(900) + 1, 1 + np.arange(1000) / 1000))
