"""The decomposition of a score into the contributions of cues and of other outcomes."""

import pytest

import lexome
from oracle import assert_close, parse_events
from trained_models import LEARNER_SCORE_TYPES, train_analysis_model

pytestmark = pytest.mark.backend


def test_contributions_sum_to_scores(create_model):
    model, oracle, _ = train_analysis_model(create_model)
    cues = {"c0": 1, "c3": 0.5, "c9": 1, "zz": 1}
    explanation = model.explain(cues, "O2", sources=1000)
    outcome_id = oracle.outcomes.index("O2")
    cue_ids = [oracle.cues.index(cue) for cue in explanation.cues["cue"]]
    cue_values = explanation.cues["value"]
    reference = oracle.reference
    assert_close(explanation.cues["activation"], reference.W[outcome_id, cue_ids] * cue_values)
    assert_close(explanation.cues["prediction"], (reference.D @ reference.W)[outcome_id, cue_ids] * cue_values)
    assert_close(
        [explanation.activation, explanation.prediction],
        [oracle.scores(cues, score_type)["O2"] for score_type in LEARNER_SCORE_TYPES],
    )
    assert_close([explanation.cues["added"].sum(), explanation.sources["added"].sum()], [explanation.added] * 2)
    assert explanation.sources["added"].abs().is_monotonic_decreasing
    assert explanation.unknown_cues == ["zz"]
    assert [model.explain(cues).outcome] == list(model.classify(cues, rule=lexome.Top(1)).outcomes)
    with pytest.raises(lexome.NotFoundError):
        model.explain(cues, "unknown")
    with pytest.raises(lexome.InvalidInputError, match="nothing to explain"):
        model.explain(["zz"])


@pytest.mark.parametrize("d_rule", ["widrow-hoff", "kalman"])
def test_model_that_has_not_learned_d_has_no_sources(create_model, d_rule):
    model = create_model(d_rule=d_rule, eta_d=0)
    model.learn(parse_events("a -> A B"))
    explanation = model.explain(["a"], "B")
    assert explanation.sources.empty
    assert (explanation.activation, explanation.added) == (pytest.approx(0.1), 0)
