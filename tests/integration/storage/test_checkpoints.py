"""Saving, restoring and restarting."""

import numpy as np
import pytest
import xarray

import lexome
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from lexome_server.learners.ndl.tuning import Tuning
from oracle import Oracle, assert_close, generate_random_events, parse_events

pytestmark = pytest.mark.backend


@pytest.fixture
def get_checkpoint_path(server):
    return lambda checkpoint: server.registry.data_directory.path / checkpoint.path


def test_learning_continues_after_a_restore(create_model):
    model = create_model()
    model.learn(parse_events("a -> A"))
    model.checkpoint("one")
    model.configure(eta=0.5)
    latest_revision = model.learn(parse_events("x -> X")).revision
    info = model.restore("one")
    assert (info.events_seen, info.settings.eta) == (1, 0.1)
    assert info.revision > latest_revision
    model.learn(parse_events("a -> B"))
    assert_close(model.weights(), [[0.09], [0.1]])
    assert_close(model.decision(), [[1.00818271, -0.0009081], [0.0081, 1.009]])


@pytest.mark.parametrize(("eta_d", "min_outcomes_for_v"), [(0, 0), (0.05, 0), (0.05, 10**6)], ids=["W", "W D V", "W D"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_clean_shutdown_saves_and_a_restart_reloads(tmp_path, create_backend, eta_d, min_outcomes_for_v, dtype):
    events = generate_random_events(np.random.default_rng(8), 500, 20, 300)
    saved_info = None
    saved_ranks = None
    for start, panel_width in (0, 64), (170, 192), (340, 128):  # the file format is independent of the panel width
        tuning = Tuning(panel_width=panel_width, min_outcomes_for_v=min_outcomes_for_v)
        with (
            Server(tmp_path, ServerConfig(backend=create_backend(tuning))) as server,
            lexome.connect(server.address) as client,
        ):
            model = client.model("m") if start else client.create("m", eta=0.1, eta_d=eta_d, dtype=dtype)
            if saved_info:
                assert model.info().revision == saved_info.revision
                assert_close(model.expected_ranks(3).mean, saved_ranks.mean, 1e-5)
            model.learn(events[start : start + 170])
            saved_info = model.info()
            saved_ranks = model.expected_ranks(3)
            if start == 340:
                Oracle(events, 0.1, eta_d).learn(events).assert_matches(model, 1e-10 if dtype == "float64" else 1e-4)


def test_a_restore_survives_a_restart_and_the_loss_of_its_checkpoint(tmp_path):
    with Server(tmp_path, ServerConfig()) as server, lexome.connect(server.address) as client:
        model = client.create("m", alpha={"b": 0.25}, betas=(0.5, 0.25), duplicates="count")
        model.learn(parse_events("a -> A"))
        model.checkpoint("one")
        model.learn(parse_events("a -> A"))
        restored = model.restore("one")
        for checkpoint in model.checkpoints():
            model.delete_checkpoint(checkpoint.name)
    with Server(tmp_path, ServerConfig()) as server, lexome.connect(server.address) as client:
        assert client.model("m").info() == restored


def test_a_restore_saves_the_replaced_state_as_a_checkpoint(create_model):
    model = create_model()
    model.checkpoint("empty")
    label = "x" * 300
    model.learn([(["a"], [label])])
    assert model.restore("empty").outcome_count == 0
    assert model.classify(["a"], rule=lexome.Top(1)).outcomes == {}
    model.restore("empty")
    assert [(checkpoint.name, checkpoint.events_seen) for checkpoint in model.checkpoints()] == [
        ("empty", 0),
        ("before-restore-1", 1),
    ]
    model.restore("before-restore-1")
    assert model.weights().outcomes.values.tolist() == [label]


def test_an_unchanged_model_is_not_written_again(create_model, get_checkpoint_path):
    model = create_model()
    model.learn(parse_events("a -> A"))
    first = model.checkpoint("first")
    second = model.checkpoint("second")
    assert get_checkpoint_path(first).samefile(get_checkpoint_path(second))
    model.learn(parse_events("a -> A"))
    assert model.checkpoint("first").events_seen == 2
    assert model.restore("second").events_seen == 1


@pytest.mark.parametrize("lines", [[], ["a ->"], ["a b -> A", "b ü -> B"]], ids=len)
def test_xarray_opens_a_checkpoint(create_model, get_checkpoint_path, lines):
    model = create_model()
    model.learn(parse_events(*lines))
    expected = model.weights()
    with xarray.open_dataarray(get_checkpoint_path(model.checkpoint("x"))) as actual:
        assert actual.dims == expected.dims
        assert [actual[dim].values.tolist() for dim in expected.dims] == [
            expected[dim].values.tolist() for dim in expected.dims
        ]
        assert_close(actual, expected)


def test_pyndl_continues_learning_from_a_checkpoint(create_model, get_checkpoint_path):
    from pyndl import ndl

    model = create_model()
    model.learn(parse_events("a -> A"))
    with xarray.open_dataarray(get_checkpoint_path(model.checkpoint("x"))) as saved:
        weights = ndl.dict_ndl(iter(parse_events("a -> B")), 0.1, (1, 1), weights=saved)
    assert_close([weights["A"]["a"], weights["B"]["a"]], [0.09, 0.1])


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:3000])


def create_byte_replacer(old_bytes, new_bytes):
    return lambda path: path.write_bytes(path.read_bytes().replace(old_bytes, new_bytes))


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (truncate_file, "is damaged"),
        (create_byte_replacer(np.float64(0.1).tobytes(), bytes(8)), "digest"),
        (create_byte_replacer(b'"eta": 0.1', b'"eta": 0.2'), "trailer checksum"),
    ],
)
def test_restoring_a_corrupt_checkpoint_fails_and_leaves_the_model_unchanged(
    create_model, get_checkpoint_path, corrupt_file, message
):
    model = create_model()
    model.learn(parse_events("a -> A"))
    saved = model.checkpoint("x")
    model.learn(parse_events("a -> A"))
    model.checkpoint("y")
    get_checkpoint_path(saved).chmod(0o600)
    corrupt_file(get_checkpoint_path(saved))
    with pytest.raises(lexome.DamagedError, match=message):
        model.restore("x")
    assert_close(model.weights(), [[0.19]])
    assert {checkpoint.name for checkpoint in model.checkpoints()} == {"x", "y"}


@pytest.mark.parametrize(("extra_event_count", "discard"), [(0, False), (1, False), (1, True)])
def test_a_model_survives_corruption_of_a_hard_linked_checkpoint(start_server, tmp_path, extra_event_count, discard):
    with start_server() as (_, client):
        model = client.create("m", eta=0.1, dtype="float64")
        model.learn(parse_events("a -> A"))
        path = tmp_path / "data" / model.checkpoint("x").path
        model.restore("x")
        model.learn(parse_events("b -> B") * extra_event_count)
        assert path.stat().st_mode & 0o222 == 0
        path.chmod(0o600)
        create_byte_replacer(np.float64(0.1).tobytes(), bytes(8))(path)
        with pytest.raises(lexome.DamagedError):
            model.restore("x", discard=discard)
    with start_server() as (_, client):
        assert_close(client.model("m").weights(), 0.1 * np.eye(1 + extra_event_count))


def test_an_export_does_not_copy_a_corrupt_snapshot(create_model, get_checkpoint_path, client, tmp_path):
    model = create_model()
    model.learn(parse_events("a -> A"))
    path = get_checkpoint_path(model.checkpoint("x"))
    path.chmod(0o600)
    create_byte_replacer(np.float64(0.1).tobytes(), bytes(8))(path)
    model.export(tmp_path / "backup.h5")
    assert_close(client.import_model("from-backup", tmp_path / "backup.h5").weights(), [[0.1]])


def test_unrelated_files_in_the_data_directory_are_not_modified(tmp_path):
    user_paths = [tmp_path / name for name in ("unfinished/thesis", "server.log", "server.lock", "models/mine/notes")]
    for path in user_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    with lexome.open(tmp_path) as client:
        with pytest.raises(lexome.AlreadyExistsError, match="is not a model"):
            client.create("mine")
        model = client.create("m")
        (tmp_path / "models/m/history-0.bak").mkdir()
        assert model.fork("copy").info().events_seen == 0
    assert {path.read_text() for path in user_paths} == {"mine"}


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "a/b", "/etc", ".hidden", "-x", "a\0", "x" * 65, 7])
def test_invalid_names_and_path_traversal_are_rejected(client, create_model, name):
    for method in client.create, client.model, client.delete, create_model().checkpoint, create_model().restore:
        with pytest.raises(lexome.InvalidInputError, match="name"):
            method(name)


def test_missing_and_existing_names_raise_errors_with_the_name(client, create_model):
    model = create_model()
    for method in client.model, client.delete, model.restore, model.delete_checkpoint:
        with pytest.raises(lexome.NotFoundError, match="'nothing'"):
            method("nothing")
    with pytest.raises(lexome.AlreadyExistsError, match=model.name):
        client.create(model.name)


def test_a_recreated_model_has_no_state_of_the_deleted_one(client, create_model):
    model = create_model()
    model.learn(parse_events("a -> A"))
    model.checkpoint("x")
    client.delete(model.name)
    new_model = client.create(model.name)
    assert (new_model.info().events_seen, new_model.checkpoints()) == (0, [])
