"""Commands that need no numerical library start without importing one."""

import pytest

from oracle import parse_events
from processes import run_command

SLOW_PACKAGES = {"h5py", "lexome_server", "matplotlib", "numba", "numpy", "pandas", "psutil", "scipy", "xarray"}


def run_and_list_imports(*arguments):
    """Run a command, and return its standard output and the top-level packages that it imported."""
    result = run_command(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0, result.stderr
    module_names = [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]
    return result.stdout, {module_name.partition(".")[0] for module_name in module_names}


@pytest.mark.parametrize("command", [[], ["serve"], ["learn"], ["plot"]], ids=str)
def test_help_imports_no_slow_package(command):
    output, packages = run_and_list_imports(*command, "--help")
    assert "Usage" in output
    assert "typer" in packages
    assert not packages & SLOW_PACKAGES


@pytest.mark.parametrize("format_options", [[], ["--json"]], ids=str)
def test_remote_classify_imports_no_slow_package(server, create_model, format_options):
    model = create_model()
    model.learn(parse_events("hi -> GREETING") * 20)
    output, packages = run_and_list_imports(
        "classify", "--cue", "hi", "-m", model.name, "--server", server.address, *format_options
    )
    assert "GREETING" in output
    assert "grpc" in packages
    assert not packages & SLOW_PACKAGES
