"""Everything that was public in a release is still there. Additions are allowed; removals and changes are not."""

import json
import pickle
import tarfile
from pathlib import Path

import pytest

import lexome
import public_interface
import stored_state

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden" / "0.1.0"
EXPECTED_RESULTS = json.loads((GOLDEN_DIRECTORY / "expected.json").read_text())


def assert_contains_golden_lines(topic, actual_lines):
    golden_lines = set((GOLDEN_DIRECTORY / f"{topic}.txt").read_text().splitlines())
    missing_lines = sorted(golden_lines - set(actual_lines))
    assert not missing_lines, "removed or changed:\n" + "\n".join(missing_lines)


def assert_same_results(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, expected_value in expected.items():
            assert_same_results(actual[key], expected_value)
    elif isinstance(expected, str):
        assert actual == expected
    else:
        assert actual == pytest.approx(expected, rel=1e-9, abs=1e-12)


@pytest.fixture(scope="module")
def upgraded_server(tmp_path_factory):
    """A server on the data directory that the release wrote. Its parent directory has the input files."""
    input_directory = tmp_path_factory.mktemp("upgraded")
    stored_state.write_input_files(input_directory)
    with tarfile.open(GOLDEN_DIRECTORY / "data.tar.gz") as archive:
        archive.extractall(input_directory / "data", filter="data")
    with public_interface.start_server_process(input_directory / "data") as server:
        yield server


@pytest.fixture(scope="module")
def server_descriptions(tmp_path_factory):
    work_directory = tmp_path_factory.mktemp("interface")
    with public_interface.start_server_process(work_directory / "data") as server:
        return public_interface.describe_running_server(server, work_directory)


def test_python_api_keeps_its_names_signatures_and_attributes():
    assert_contains_golden_lines("python_api", public_interface.describe_python_api())


@pytest.mark.parametrize(
    ("options", "event_count"),
    [
        ({"format": "text", "encoding": "cp1252", "epochs": 3, "shuffle": 0, "start": 1}, 5),
        ({"min_count": 2, "skip_bad": True, "ignore_sequences": True}, 2),
        ({"unit": "sentence", "split_at": "or", "lemmas": "en", "keep_case": True}, 2),
        ({"unit": "window", "window": 2, "context": "sentence"}, 15),
        ({"unit": "neighbours", "before": 1, "after": 1}, 13),
    ],
)
def test_read_keeps_its_keywords(tmp_path, options, event_count):
    stored_state.write_input_files(tmp_path)
    assert len(list(lexome.read(tmp_path / "book.txt", **options))) == event_count


def test_commands_keep_their_arguments_flags_and_variables():
    assert_contains_golden_lines("commands", public_interface.describe_commands())


def test_protocol_keeps_its_methods_fields_and_enum_values():
    assert_contains_golden_lines("protocol", public_interface.describe_protocol())


@pytest.mark.parametrize("topic", ["checkpoint", "log", "data_directory", "json_output", "metrics"])
def test_files_and_outputs_keep_their_names(server_descriptions, topic):
    assert_contains_golden_lines(topic, server_descriptions[topic])


@pytest.mark.parametrize("name", public_interface.MODEL_SETTINGS)
def test_stored_model_recovers_continues_and_restores(upgraded_server, name):
    assert_same_results(stored_state.query_model(upgraded_server.client, name), EXPECTED_RESULTS[name])


@pytest.mark.parametrize("name", stored_state.INTERRUPTED_MODELS)
def test_interrupted_file_run_resumes(upgraded_server, name):
    results = stored_state.resume_model(upgraded_server.client, name, upgraded_server.data_directory.parent)
    assert results["resumed"] == 7
    assert_same_results(results, EXPECTED_RESULTS[name])


def test_stored_reader_options_still_apply(upgraded_server):
    data_directory = upgraded_server.data_directory
    results = stored_state.evaluate_with_stored_options(data_directory, data_directory.parent)
    assert_same_results(results, EXPECTED_RESULTS["reader"])


@pytest.mark.parametrize("path", sorted(GOLDEN_DIRECTORY.glob("*.pickle")), ids=lambda path: path.stem)
def test_pickled_estimator_predicts_and_learns_the_same(path):
    assert_same_results(stored_state.query_pickle(path), EXPECTED_RESULTS[path.stem])


def test_pickled_events_and_results_load(client):
    stored = pickle.loads((GOLDEN_DIRECTORY / "values.pkl").read_bytes())
    current = stored_state.compute_public_values(client)
    for name in "events", "receipt", "settings", "classification":
        assert stored[name] == current[name]
    assert stored["evaluation"].metrics() == pytest.approx(current["evaluation"].metrics())
    assert stored["explanation"].prediction == pytest.approx(current["explanation"].prediction)
    assert stored["comparison"].span("jaccard") == current["comparison"].span("jaccard")
