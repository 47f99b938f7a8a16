"""Every storage format opens. The fixtures are killed servers' data directories, and are never regenerated."""

import json
import shutil
from pathlib import Path

import h5py
import pytest

import lexome
from connectionist_oracle import get_all_weights
from lexome_server.model.producer_table import ProducerProgress
from lexome_server.storage.checkpoint_file import CheckpointFile
from oracle import Oracle, assert_close, parse_events

TESTS_DIRECTORY = Path(__file__).parents[2]
EVENTS = parse_events("a b -> A", "b ü -> B")
FIRST_NAME = "ada@example.org"
SECOND_NAME = "bob@example.org"


@pytest.fixture(params=["format-1", "format-2"])
def fixture_directory(request):
    return TESTS_DIRECTORY / request.param


def learn_sequences(model, *sequence_names):
    for sequence_name in sequence_names:
        model.learn([lexome.Event(*event, sequence_name) for event in EVENTS])


def assert_contexts_continue(client, model, learned_names):
    """Further events must have the effect that they have on a model that was never stored."""
    reference = client.create(f"{model.name}-reference", kind="srn", hidden=4, dtype="float64")
    learn_sequences(reference, *learned_names, FIRST_NAME, SECOND_NAME)
    learn_sequences(model, FIRST_NAME, SECOND_NAME)
    for actual, expected in zip(get_all_weights(model), get_all_weights(reference), strict=True):
        assert_close(actual, expected, 1e-12)


def test_models_and_checkpoints_open(start_server, tmp_path, fixture_directory):
    shutil.unpack_archive(fixture_directory / "data.tar.gz", tmp_path / "data", filter="data")
    oracle = Oracle(EVENTS).learn(EVENTS)
    with start_server() as (_, client):
        oracle.assert_matches(client.import_model("imported", fixture_directory / "checkpoint.h5"))
        model = client.model("m")
        oracle.eta = 0.2
        oracle.learn([({"a": 0.5}, {"B": 2}), *EVENTS]).assert_matches(model)
        events_path = tmp_path / "events.tab"
        events_path.write_text("a_b\tA\nb_ü\tB\n", encoding="utf-8")
        assert model.learn(lexome.read(events_path), resume=True).events_seen == 5
        model.restore("two")
        Oracle(EVENTS).learn(EVENTS).assert_matches(model)


def test_solved_scores_and_previous_checkpoints_of_format_2_open(start_server, tmp_path):
    shutil.unpack_archive(TESTS_DIRECTORY / "format-2/data.tar.gz", tmp_path / "data", filter="data")
    with start_server() as (_, client):
        assert client.model("solved").classify(["a", "b"], scores="solved").outcomes == pytest.approx({"A": 1})
        assert client.model("m").restore("two@previous").events_seen == 1


def test_contexts_continue_from_snapshots_logs_and_imports(start_server, tmp_path, fixture_directory):
    shutil.unpack_archive(fixture_directory / "sequences.tar.gz", tmp_path / "data", filter="data")
    with start_server() as (_, client):
        assert_contexts_continue(client, client.model("saved"), [FIRST_NAME])
        assert_contexts_continue(client, client.model("logged"), [FIRST_NAME, SECOND_NAME])
        imported = client.import_model("imported", fixture_directory / "sequences.h5")
        assert_contexts_continue(client, imported, [FIRST_NAME])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_copies_of_an_unchanged_format_1_model_have_no_sequence_names(start_server, tmp_path, is_loaded):
    shutil.unpack_archive(TESTS_DIRECTORY / "format-1/sequences.tar.gz", tmp_path / "data", filter="data")
    assert FIRST_NAME.encode() in (tmp_path / "data/models/saved/checkpoints/x.h5").read_bytes()
    with start_server() as (_, client):
        model = client.model("saved")
        if is_loaded:
            model.info()
        model.export(tmp_path / "export.h5")
        checkpoint_path = tmp_path / "data" / model.checkpoint("y").path
        assert_contexts_continue(client, client.import_model("imported", tmp_path / "export.h5"), [FIRST_NAME])
        assert_contexts_continue(client, model.fork("fork"), [FIRST_NAME])
    for path in (tmp_path / "export.h5", checkpoint_path, *tmp_path.glob("data/models/fork/*/*")):
        assert FIRST_NAME.encode() not in path.read_bytes()


def test_no_file_has_a_sequence_name(start_server, tmp_path):
    with start_server() as (_, client):
        model = client.create("m", kind="srn", hidden=4)
        learn_sequences(model, FIRST_NAME)
        model.checkpoint("x")
        model.export(tmp_path / "export.h5")
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"log.db", "x.h5", "export.h5"} <= {path.name for path in paths}
    assert [path for path in paths if FIRST_NAME.encode() in path.read_bytes()] == []
    with h5py.File(tmp_path / "export.h5") as file:
        assert file.attrs["lexome_format"] == 2


@pytest.mark.parametrize("file_name", ["checkpoint.h5", "sequences.h5"])
def test_a_rewritten_checkpoint_has_the_same_digest(tmp_path, file_name):
    with CheckpointFile(TESTS_DIRECTORY / "format-2" / file_name) as original:
        original.write_copy(tmp_path / file_name)
    with CheckpointFile(tmp_path / file_name) as copy:
        assert copy.digest == original.digest


def test_producer_progress_is_stored_in_a_fixed_order():
    progress = ProducerProgress(
        number=1, lineage="l", source="s", fingerprint="f", learned=2, without_cues=3, overshoots=4, squared_error=0.5
    )
    assert json.dumps(progress.to_json()) == '[1, "l", "s", "f", 2, 3, 4, 0.5]'
    assert ProducerProgress.from_json(progress.to_json()) == progress
