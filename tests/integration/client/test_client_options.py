"""The client's tokens, sizes, errors and listings."""

import pandas
import pytest

import lexome
from lexome.cli.options.connection import ConnectionOptions
from lexome_protos.byte_sizes import parse_byte_size
from lexome_protos.errors import get_error_class

TOKEN = "token-0123456789abcdef"
REMOTE_ADDRESSES = ["example.invalid:1", "192.0.2.1:1", "[2001:db8::1]:1", "ipv4:127.0.0.1:1,192.0.2.1:1", "dns:1"]
LOCAL_ADDRESSES = ["localhost:1", "127.0.0.2:1", "[::1]:1", "0.0.0.0:1", "unix:/missing", "dns:///localhost:1"]


@pytest.fixture
def channel_addresses(monkeypatch):
    """Record the address of each new client instead of opening a channel."""
    addresses = []
    monkeypatch.setattr("lexome.client.Connection.open_channel", lambda _, address, *__: addresses.append(address))
    return addresses


@pytest.mark.parametrize("address", REMOTE_ADDRESSES)
def test_token_for_a_remote_host_needs_tls_or_insecure(channel_addresses, address):
    with pytest.raises(lexome.InvalidInputError, match=r"unencrypted.*insecure=True"):
        lexome.connect(address, TOKEN)
    assert channel_addresses == []
    lexome.connect(address, TOKEN, insecure=True)
    lexome.connect(address, TOKEN, tls=True)
    lexome.connect(address)
    assert channel_addresses == [address] * 3


@pytest.mark.parametrize("address", LOCAL_ADDRESSES)
def test_token_for_a_local_address_needs_no_tls(channel_addresses, address):
    lexome.connect(address, TOKEN)
    assert channel_addresses == [address]


def test_command_line_validates_its_token(channel_addresses, monkeypatch):
    monkeypatch.setenv("LEXOME_TOKEN", TOKEN)
    with pytest.raises(lexome.InvalidInputError, match="--insecure"):
        ConnectionOptions(server=REMOTE_ADDRESSES[0]).create_client()
    ConnectionOptions(server=REMOTE_ADDRESSES[0], insecure=True).create_client()
    monkeypatch.setenv("LEXOME_TOKEN", "")
    with pytest.raises(lexome.InvalidInputError, match="LEXOME_TOKEN is set but empty"):
        ConnectionOptions(server="127.0.0.1:1").create_client()
    with pytest.raises(lexome.InvalidInputError, match="token is empty"):
        lexome.connect("127.0.0.1:1", "")
    assert channel_addresses == REMOTE_ADDRESSES[:1]


@pytest.mark.parametrize(
    ("value", "expected"), [("2GB", 2 * 10**9), ("1.5 KiB", 1536), ("500m", 5 * 10**8), ("42", 42), (2e9, 2 * 10**9)]
)
def test_sizes_are_parsed(value, expected):
    assert parse_byte_size(value, "memory") == expected


@pytest.mark.parametrize("memory", ["lots", "", "0GB", "0.5", 0, -1, True, float("nan"), float("inf"), [1]])
def test_open_rejects_invalid_memory_before_it_starts_a_server(tmp_path, memory):
    with pytest.raises(lexome.InvalidInputError, match=r"memory must be .* such as 500MB"):
        lexome.open(tmp_path / "data", memory=memory)
    assert not (tmp_path / "data").exists()


def test_open_passes_a_size_in_text_to_the_server(tmp_path):
    with lexome.open(tmp_path / "data", memory="2GB") as client:
        assert client.estimate([(["a"], ["x"])]).memory_budget == 2 * 10**9


def test_user_defined_subclass_is_not_raised_for_internal_errors():
    class ApplicationError(lexome.LexomeError):
        pass

    assert get_error_class(ApplicationError.code) is lexome.LexomeError


def test_column_named_skipped_does_not_affect_the_receipt(create_model):
    table = pandas.DataFrame({"cues": ["a_b", "c"], "outcomes": ["x", "y"], "skipped": ["no", "yes"]})
    receipt = create_model().learn(table)
    assert (receipt.learned, receipt.skipped) == (2, 0)


def test_model_list_equals_its_names_and_shows_statuses(start_server, tmp_path):
    with start_server() as (_, client):
        client.create("corrupt")
        client.create("valid")
    for snapshot_path in (tmp_path / "data").glob("**/corrupt/**/*.h5"):
        snapshot_path.unlink()
        snapshot_path.write_bytes(b"not a checkpoint")
    with start_server() as (_, client):
        client.model("valid").info()
        with pytest.raises(lexome.DamagedError):
            client.model("corrupt").info()
        models = client.models()
    assert models == ["corrupt", "valid"]
    assert models.statuses["valid"] == lexome.ModelStatus("loaded")
    assert "cannot be loaded" in models.statuses["corrupt"].error
    assert repr(models) == "['corrupt' (damaged), 'valid']"
