"""Option 1, in which a second pass over the events learns D while W is frozen."""

import numpy as np
import pytest

import lexome
from oracle import Oracle, assert_close, generate_random_events, parse_events

pytestmark = pytest.mark.backend


def test_second_pass_learns_d_from_final_w(create_model):
    events = generate_random_events(np.random.default_rng(0), 300, 20, 30)
    oracle = Oracle(events, eta_d=0).learn(events)
    cue_matrix, target_matrix = oracle.stack_events(events)
    for cues, targets in zip(cue_matrix.T, target_matrix.T, strict=True):
        activations = oracle.reference.W @ cues
        oracle.reference.D += 0.02 * np.outer(targets - oracle.reference.D @ activations, activations)
    model = create_model()
    receipt = model.learn_in_two_passes(iter(events), eta_d=0.02)
    assert (receipt.learned, receipt.events_seen, model.info().settings.option) == (300, 600, 1)
    oracle.assert_matches(model)
    with pytest.raises(lexome.InvalidInputError, match="frozen W already"):
        model.learn_in_two_passes(events)


def test_empty_w_cannot_be_frozen(create_model):
    for freeze_weights in (
        lambda: create_model(option=1),
        lambda: create_model().configure(option=1),
        lambda: create_model().learn_in_two_passes([]),
    ):
        with pytest.raises(lexome.InvalidInputError, match="freezes W, which is empty"):
            freeze_weights()


def test_resume_distinguishes_first_and_second_pass(create_model, tmp_path):
    path = tmp_path / "events.tab"
    path.write_text("a\tA\t3\n")
    model = create_model(eta_d=0)
    model.learn(lexome.read(path))
    model.configure(option=1, eta_d=0.1)  # the state after a client crashed between the passes
    for expected_resumed_count in 0, 3:
        receipt = model.learn_in_two_passes(lexome.read(path), resume=True)
        assert (receipt.resumed, receipt.events_seen) == (expected_resumed_count, 6)
    assert_close(model.weights(), [[0.271]])


def test_two_passes_preserve_configured_eta_d(create_model, tmp_path):
    model = create_model(eta_d=0.05)
    for invalid_arguments in {"events": 5}, {"events": []}, {"events": parse_events("a -> A"), "resume": True}:
        with pytest.raises(lexome.InvalidInputError):
            model.learn_in_two_passes(**invalid_arguments)
        assert model.info().settings.eta_d == 0.05
    path = tmp_path / "events.tab"
    path.write_text("a\tA\t3\ninvalid\n")
    with pytest.raises(lexome.InvalidInputError, match="line 2"):
        model.learn_in_two_passes(lexome.read(path))
    assert model.info().events_seen == 0
    path.write_text("a\tA\t3\n")
    model.learn_in_two_passes(lexome.read(path))
    assert model.info().settings.eta_d == 0.05
    assert model.learn(lexome.read(path), resume=True).resumed == 3
    with pytest.raises(lexome.InvalidInputError, match=r"eta_d=0\.05"):
        model.learn_in_two_passes(lexome.read(path), eta_d=0.5, resume=True)
