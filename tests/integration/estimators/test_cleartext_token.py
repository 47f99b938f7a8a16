"""Only LEXOME_ALLOW_CLEARTEXT_TOKEN lets commands and estimators send a token to another machine without TLS."""

import pytest
from typer.testing import CliRunner

import lexome
from lexome.cli import app
from lexome.estimators.scratch import ScratchModel


def run_models_command(address):
    assert CliRunner().invoke(app, ["models", "--server", address], catch_exceptions=False).exit_code == 0


def create_estimator_model(address):
    assert ScratchModel(address).get_or_create_model().name.startswith("estimator-")


@pytest.mark.parametrize("call_server", [run_models_command, create_estimator_model])
def test_client_ignores_the_insecure_variable_of_the_server(estimator_server, monkeypatch, call_server):
    monkeypatch.setattr("lexome.client.is_local_target", lambda _: False)  # the loopback server counts as remote
    monkeypatch.setenv("LEXOME_TOKEN", "token-0123456789abcdef")
    monkeypatch.setenv("LEXOME_INSECURE", "1")
    with pytest.raises(lexome.InvalidInputError, match="unencrypted"):
        call_server(estimator_server.address)
    monkeypatch.delenv("LEXOME_INSECURE")
    monkeypatch.setenv("LEXOME_ALLOW_CLEARTEXT_TOKEN", "1")
    call_server(estimator_server.address)
