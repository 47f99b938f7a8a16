"""Model and checkpoint names that a file system may confuse, and checkpoints that are replaced."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import lexome
from oracle import parse_events

CONFLICTING_NAMES = [
    ("reader", "Reader"),
    ("straße", "STRASSE"),
    ("\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", "\N{ANGSTROM SIGN}"),
    ("\N{HANGUL SYLLABLE GA}", "\N{HANGUL CHOSEONG KIYEOK}\N{HANGUL JUNGSEONG A}"),
    ("v1", "v1."),
]


def get_event_counts(model):
    return {checkpoint.name: checkpoint.events_seen for checkpoint in model.checkpoints()}


@pytest.mark.parametrize(("name", "conflicting_name"), CONFLICTING_NAMES)
def test_a_conflicting_name_is_rejected(start_server, name, conflicting_name):
    with start_server() as (_, client):
        model = client.create(name)
        model.checkpoint(name)
        for create in (client.create, model.fork, model.checkpoint):
            with pytest.raises(lexome.InvalidInputError, match="conflicts with"):
                create(conflicting_name)
        assert client.models() == [name]
        assert get_event_counts(model) == {name: 0}
        client.delete(name)
        assert client.create(conflicting_name).info().events_seen == 0


def test_only_one_of_concurrently_created_conflicting_names_exists(start_server):
    with start_server() as (_, client), ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(client.create, name) for name in ("ab", "Ab", "aB", "AB")]
        assert sum(isinstance(future.exception(), lexome.InvalidInputError) for future in futures) == 3
        assert len(client.models()) == 1


def test_an_alias_of_a_model_directory_is_not_a_second_model(start_server, tmp_path):
    with start_server() as (_, client):
        client.create("reader")
        (tmp_path / "data/models/Reader").symlink_to("reader")
        for use_name in (client.model, client.delete):
            with pytest.raises(lexome.NotFoundError):
                use_name("Reader")
        assert client.models() == ["reader"]


def test_existing_names_that_differ_in_case_stay_usable(start_server, tmp_path):
    models_directory = tmp_path / "data/models"
    with start_server() as (_, client):
        client.create("reader").checkpoint("best")
    if (models_directory / "Reader").exists():
        pytest.skip("the file system is case-insensitive")
    shutil.copyfile(models_directory / "reader/checkpoints/best.h5", models_directory / "reader/checkpoints/Best.h5")
    shutil.copytree(models_directory / "reader", models_directory / "Reader")
    with start_server() as (_, client):
        assert client.models() == ["Reader", "reader"]
        model = client.model("Reader")
        model.learn(parse_events("a -> A"))
        model.checkpoint("Best")
        assert get_event_counts(model) == {"best": 0, "Best": 1, "Best@previous": 0}
        assert model.restore("best").events_seen == 0
        assert client.model("reader").learn(parse_events("a -> A") * 2).events_seen == 2


def test_the_most_recently_replaced_checkpoint_can_be_restored(create_model):
    model = create_model()
    for _ in range(3):
        model.learn(parse_events("a -> A"))
        model.checkpoint("best")
    model.checkpoint("best")
    assert get_event_counts(model) == {"best@previous": 2, "best": 3}
    assert model.restore("best@previous").events_seen == 2
    with pytest.raises(lexome.InvalidInputError, match="name"):
        model.checkpoint("best@previous")
    model.delete_checkpoint("best@previous")
    assert get_event_counts(model) == {"best": 3}


def test_temporary_forks_are_not_listed(start_server):
    with start_server() as (server, client):
        client.create("m")
        with server.registry.create_temporary_fork("m"):
            assert client.models() == ["m"]
