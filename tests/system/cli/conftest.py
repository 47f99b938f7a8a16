import json

import pytest

from processes import run_command


@pytest.fixture
def run_lexome(server):
    """A function that runs `lexome` in a subprocess, against the shared server, and checks its exit status.

    It returns the parsed output of a successful command with `--json`, and otherwise the completed process.
    """

    def run_and_check(*arguments, expect_failure=False, stdin=""):
        result = run_command(*arguments, stdin=stdin, LEXOME_SERVER=server.address)
        assert result.returncode == (1 if expect_failure else 0), result.stderr
        assert "Traceback" not in result.stderr
        return json.loads(result.stdout) if "--json" in arguments and not expect_failure else result

    return run_and_check
