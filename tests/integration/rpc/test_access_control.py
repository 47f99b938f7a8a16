"""Tokens, TLS, and the addresses that a server may listen on."""

import json

import grpc
import pytest
import trustme

import lexome
from lexome_server.rpc.authentication import AccessPolicy
from lexome_server.rpc.interceptor import SERVICE
from limited_server import READ_TOKEN, TOKEN, build_token_metadata
from oracle import parse_events
from processes import run_command, start_server_process, wait_until

WRITING_METHODS = {
    "Configure",
    "CreateCheckpoint",
    "CreateModel",
    "DeleteCheckpoint",
    "DeleteModel",
    "ForkModel",
    "ImportModel",
    "Learn",
    "LearnBatch",
    "Observe",
    "RestoreCheckpoint",
    "Solve",
}


def get_status_of_empty_call(channel, method_name, token):
    """Call the method without a request. An authorized call fails with INVALID_ARGUMENT."""
    method = channel.stream_stream(f"/{SERVICE.full_name}/{method_name}")
    return method(iter([]), metadata=build_token_metadata(token)).code().name


def test_every_method_requires_the_right_token(start_server):
    with (
        start_server(access_policy=AccessPolicy(TOKEN, READ_TOKEN)) as (server, local_client),
        grpc.insecure_channel(server.address) as channel,
    ):
        for method_name in SERVICE.methods_by_name:
            for invalid_token in (None, "wrong", TOKEN[:-1], "None"):
                assert get_status_of_empty_call(channel, method_name, invalid_token) == "UNAUTHENTICATED"
            expected_status = "PERMISSION_DENIED" if method_name in WRITING_METHODS else "INVALID_ARGUMENT"
            assert get_status_of_empty_call(channel, method_name, READ_TOKEN) == expected_status
            assert get_status_of_empty_call(channel, method_name, TOKEN) == "INVALID_ARGUMENT"
        local_client.create("m")  # the owner of the data directory needs no token
        with lexome.connect(server.address, token=READ_TOKEN) as reader, pytest.raises(lexome.PermissionDeniedError):
            reader.model("m").learn(parse_events("a -> A"))
        with lexome.connect(server.address) as anonymous_client:
            assert not anonymous_client.healthy()  # NOT_SERVING: health checks need no token
            with pytest.raises(lexome.UnauthenticatedError):
                anonymous_client.models()


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "example.org:1"])
def test_a_non_loopback_address_requires_a_token_or_insecure(address):
    with pytest.raises(lexome.InvalidInputError, match="LEXOME_TOKEN"):
        AccessPolicy().validate_listen_address(address)
    for access_policy in AccessPolicy(TOKEN), AccessPolicy(insecure=True):
        access_policy.validate_listen_address(address)


@pytest.mark.parametrize("token", ["short", "with a space 0123456789", "line\n0123456789abcdef"])
def test_an_invalid_token_is_rejected_without_being_shown(token):
    with pytest.raises(lexome.InvalidInputError) as error:
        AccessPolicy(token)
    assert token not in str(error.value)


def test_serve_command_applies_tls_and_tokens_and_logs_json_without_the_token(tmp_path):
    ca_path = tmp_path / "ca.pem"
    server_pem_path = tmp_path / "server.pem"
    token_path = tmp_path / "token"
    log_path = tmp_path / "log"
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server_pem_path)
    token_path.write_text(TOKEN + "\n")
    flags = ["--tls-cert", server_pem_path, "--tls-key", server_pem_path, "--token-file", token_path]
    with log_path.open("w") as log, start_server_process(tmp_path / "data", *flags, stderr=log) as (_, address):
        wait_until(lambda: run_command("health", "--server", address, "--tls-ca", ca_path).returncode == 0)
        command = ["create", "--model", "m", "--server", address]
        assert "unavailable" in run_command(*command, LEXOME_TOKEN=TOKEN).stderr
        assert "unavailable" in run_command(*command, "--tls", LEXOME_TOKEN=TOKEN).stderr
        assert "token is wrong" in run_command(*command, "--tls-ca", ca_path, LEXOME_TOKEN=READ_TOKEN).stderr
        assert run_command(*command, "--tls-ca", ca_path, LEXOME_TOKEN=TOKEN).returncode == 0
        assert (tmp_path / "data/.lexome-server.lock").stat().st_mode & 0o077 == 0
    log_text = log_path.read_text()
    assert "0123456789abcdef" not in log_text
    records = [json.loads(line) for line in log_text.splitlines() if line.startswith("{")]
    assert [record["event"] for record in records] == ["recovering", "serving", "loaded", "stopping"]
