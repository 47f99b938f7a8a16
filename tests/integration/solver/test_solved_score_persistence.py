"""Solved scores and co-occurrence counts in checkpoints, exports, forks and recovery."""

import tarfile
from pathlib import Path

import h5py
import pytest
import xarray

import lexome
from oracle import assert_close, parse_events
from processes import start_server_process

pytestmark = pytest.mark.backend


def test_solved_scores_and_counts_survive_restore_fork_and_import(client, create_model, tmp_path):
    events = parse_events("a b -> A", "b -> B", "c -> A B")
    export_path = tmp_path / "model.h5"
    model = create_model(keep_counts=True)
    model.checkpoint("empty")
    model.learn(events[:2])
    model.solve()
    initial_weights = model.weights(solved=True)
    model.checkpoint("solved")
    model.export(export_path)
    assert_close(xarray.open_dataarray(export_path), model.weights())
    assert_close(xarray.open_dataarray(export_path, group="solved"), initial_weights)
    assert model.restore("empty").solved_at is None
    model.restore("solved")
    for copy in model.fork(f"{model.name}-fork"), client.import_model(f"{model.name}-import", export_path), model:
        assert_close(copy.weights(solved=True), initial_weights)
        copy.learn(events[2:])
        copy.solve()
        weights_from_counts = copy.weights(solved=True)
        copy.solve(events)
        assert_close(weights_from_counts, copy.weights(solved=True))


@pytest.mark.parametrize("dataset_name", ["solved/W", "state/counts/cues/data", "state/counts/outcomes/indices"])
def test_digest_covers_solved_scores_and_counts(client, create_model, tmp_path, dataset_name):
    export_path = tmp_path / "model.h5"
    model = create_model(keep_counts=True)
    model.learn(parse_events("a b -> A", "b -> B"))
    model.solve()
    model.export(export_path)
    with h5py.File(export_path, "r+") as file:
        file[dataset_name][0] += 1
    with pytest.raises(lexome.InvalidInputError, match="digest"):
        client.import_model("tampered", export_path)


def test_solved_scores_and_counts_survive_kill_and_corrupt_snapshot(tmp_path):
    with start_server_process(tmp_path) as (process, address), lexome.connect(address) as client:
        model = client.create("m", eta=0.1, keep_counts=True)
        model.learn(parse_events("a -> A", "b -> B"))
        revision = model.solve().revision
        model.learn(parse_events("c -> C"))
        process.kill()
    [snapshot_path] = tmp_path.glob(f"models/m/history-*/{revision}.h5")
    snapshot_path.chmod(0o600)
    snapshot_path.write_bytes(snapshot_path.read_bytes()[:-700])
    with lexome.open(tmp_path) as client:
        model = client.model("m")
        assert model.classify(["a", "c"], scores="solved").outcomes == pytest.approx({"A": 1})
        for _ in range(2):
            model.solve()
        assert model.classify(["a", "c"], scores="solved").outcomes == pytest.approx({"A": 1, "C": 1})
    assert len(list(tmp_path.glob("models/m/history-*/solved-*"))) == 1


def test_format_1_model_with_solved_scores_opens(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "format-1" / "solved.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with lexome.open(tmp_path / "data") as client:
        model = client.model("solved")
        assert model.classify(["a", "b"], scores="solved").outcomes == pytest.approx({"A": 1})
        assert model.info().settings.outcomes == ("A", "B", "C")
        model.solve()
        assert model.classify(["c"], scores="solved").outcomes == pytest.approx({"C": 1})
