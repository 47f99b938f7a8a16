"""The declarations of the settings: their agreement with lexome.proto, their conversions and their validation."""

import json
from dataclasses import fields

import pytest

from lexome import InvalidInputError, Settings
from lexome.operations.candidate_specs import parse_candidates
from lexome_protos.model_kinds import MODEL_KINDS, SettingGroup
from lexome_protos.settings import SETTING_SPECS, from_message, from_message_with_defaults, to_message
from lexome_protos.v1 import lexome_pb2 as pb

# A value for every setting that differs from its default.
CHANGED_VALUES = {
    "eta": 0.25,
    "eta_d": 0.5,
    "option": 3,
    "dtype": "float64",
    "alpha": 0.125,
    "cue_alphas": {"a": 0.5},
    "betas": (0.5, 0.25),
    "lambda_": 2.0,
    "duplicates": "count",
    "outcomes": ("A", "B"),
    "keep_counts": True,
    "ngrams": (2, 4),
    "word_cues": True,
    "case": "keep",
    "kind": "srn",
    "d_rule": "kalman",
    "hidden": (7, 3),
    "recurrent": 1,
    "units": "logistic",
    "loss": "cross-entropy",
    "momentum": 0.5,
    "decay": 0.25,
    "seed": 2**64 - 1,
    "spread": 0.75,
    "window": 4,
    "auto": True,
    "clusters": 3,
    "conscience": True,
    "reading": "{}",
    "second_pass_eta_d": 0.5,
}
COMMON_REPR = "dtype='float32', duplicates='once', ngrams=(3,), word_cues=False, case='lower', reading=''"
GRADIENT_REPR = (
    f"eta=0.1, {COMMON_REPR}, outcomes=None, units='logistic', loss='cross-entropy', momentum=0.0, decay=0.0"
)


def create_settings(**values):
    return from_message_with_defaults(to_message(values))


def test_settings_class_and_message_have_the_same_fields():
    assert [field.name for field in fields(Settings)] == [field.name for field in pb.Settings.DESCRIPTOR.fields]


def test_every_setting_round_trips_through_its_message():
    assert CHANGED_VALUES.keys() == SETTING_SPECS.keys()
    assert from_message(to_message(CHANGED_VALUES)) == CHANGED_VALUES


def test_message_distinguishes_a_zero_value_from_an_absent_one():
    assert from_message(to_message({})) == {}
    for field in pb.Settings.DESCRIPTOR.fields:
        assert field.has_presence or field.is_repeated, field.name


def test_every_setting_round_trips_through_json():
    settings = Settings(**CHANGED_VALUES)
    stored_values = json.loads(json.dumps(settings.to_json()))
    assert list(stored_values) == list(CHANGED_VALUES)
    assert Settings.from_json(stored_values) == settings


def test_from_json_defaults_a_missing_key_and_rejects_an_unknown_one():
    assert Settings.from_json({"eta": 0.5}) == Settings(eta=0.5)
    with pytest.raises(TypeError, match="speed"):
        Settings.from_json({"speed": 3})


def test_every_group_has_a_setting_and_a_kind():
    assert {spec.group for spec in SETTING_SPECS.values()} == set(SettingGroup)
    assert {group for kind in MODEL_KINDS.values() for group in kind.setting_groups} == set(SettingGroup)


@pytest.mark.parametrize(
    ("kind", "expected_arguments"),
    [
        (
            "ndl",
            f"eta=0.001, {COMMON_REPR}, outcomes=None, eta_d=0.001, d_rule='widrow-hoff', option=2, alpha=None, "
            "cue_alphas={}, betas=(1.0, 1.0), lambda_=1.0, keep_counts=False",
        ),
        ("delta", GRADIENT_REPR),
        ("hebb", f"eta=0.1, {COMMON_REPR}, outcomes=None, auto=False, decay=0.0"),
        ("backprop", f"{GRADIENT_REPR}, hidden=(50,), seed=0, spread=0.5"),
        ("competitive", f"eta=0.05, {COMMON_REPR}, clusters=4, conscience=True, seed=0"),
        ("srn", f"{GRADIENT_REPR}, hidden=(50,), seed=0, spread=0.5, recurrent=0, window=0"),
    ],
)
def test_repr_shows_the_settings_and_defaults_of_the_kind(kind, expected_arguments):
    assert repr(create_settings(kind=kind)) == f"Settings(kind={kind!r}, {expected_arguments})"


@pytest.mark.parametrize(
    ("spec_string", "expected_settings"),
    [
        ("ndl lambda=2 eta-d=0 keep_counts=yes", {"kind": "ndl", "lambda_": 2, "eta_d": 0, "keep_counts": True}),
        ("srn memory-window=3 hidden=4,2", {"kind": "srn", "window": 3, "hidden": [4, 2]}),
        ("delta outcomes=1,true", {"kind": "delta", "outcomes": ["1", "true"]}),
    ],
)
def test_candidate_spec_uses_the_declared_flags_and_parsers(spec_string, expected_settings):
    assert parse_candidates(spec_string) == {spec_string: expected_settings}


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"reading": "x" * 10_001}, "reading must have at most 10,000 characters"),
        ({"cue_alphas": {"a": float("nan")}}, "the alpha of cue 'a' must be a number from 0"),
        ({"outcomes": []}, "outcomes: the list is empty"),
        ({"eta": 0.1, "alpha": 0.1}, "eta or alpha, not both"),
    ],
)
def test_invalid_value_is_rejected(values, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        create_settings(**values)
