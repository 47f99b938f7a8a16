"""A user's installation: outside the checkout, without a compiler, and with a read-only package and home directory.

These tests download the dependencies, so `make test-wheel` runs them and `make test` does not.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from processes import wait_for_endpoint

REPOSITORY_ROOT = Path(__file__).parents[2]
EXTRAS = ("plot", "lemmas", "sklearn", "river")
# Without its capabilities, root is subject to file permissions like any other user.
DROP_CAPABILITIES = [shutil.which("setpriv"), "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
ADAPTERS_SCRIPT = """
from lexome import river, sklearn

print(*sklearn.LexomeClassifier().fit([[1, 0], [0, 1]] * 20, ["a", "b"] * 20).predict([[0, 1], [1, 0]]))
classifier = river.LexomeClassifier()
classifier.learn_one({"x": 1}, "c")
print(classifier.predict_one({"x": 1}))
"""


def build_wheel_requirements(output_directory):
    """Build a wheel, and return pip requirements for it with the newest dependencies."""
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", output_directory, REPOSITORY_ROOT]
    subprocess.run(command, check=True)
    [wheel_path] = output_directory.glob("*.whl")
    return [f"{wheel_path}[{','.join(EXTRAS)}]"]


def build_git_requirements(output_directory):
    """Commit a copy of the checkout, and return pip requirements for it with the oldest allowed dependencies."""
    repository = output_directory / "repository"
    shutil.copytree(REPOSITORY_ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__", "node_modules"))
    for arguments in ["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--no-gpg-sign", "--message", "All"]:
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@", *arguments]
        subprocess.run(command, cwd=repository, check=True)
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for extra in EXTRAS:
        requirements += project["optional-dependencies"][extra]
    oldest_requirements = [requirement.replace(">=", "==") for requirement in requirements]
    url = f"git+file://localhost{repository}"  # older versions of pip require the host
    return [f"lexome[{','.join(EXTRAS)}] @ {url}", *oldest_requirements]


@pytest.fixture(params=[build_wheel_requirements, build_git_requirements], ids=["wheel-newest", "git-oldest"])
def user_environment(request, tmp_path):
    """The environment variables of a user whose home directory and only installation are read-only."""
    build_requirements = request.param
    if build_requirements is build_git_requirements and sys.version_info >= (3, 13):
        pytest.skip("some of the oldest dependencies have no wheels for this Python")
    venv_directory = tmp_path / "venv"
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    subprocess.run([sys.executable, "-m", "venv", venv_directory], check=True)
    bin_directory = venv_directory / "bin"
    (bin_directory / "git").symlink_to(shutil.which("git"))
    pip_environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pip_command = [bin_directory / "pip", "install", "--quiet", "--only-binary", ":all:", *build_requirements(tmp_path)]
    subprocess.run(pip_command, env=pip_environment | {"PATH": str(bin_directory)}, check=True)
    subprocess.run(["chmod", "-R", "a-w", venv_directory, home_directory], check=True)
    yield {"PATH": str(bin_directory), "HOME": home_directory, "LANG": "C.UTF-8"}
    subprocess.run(["chmod", "-R", "u+w", venv_directory], check=True)
    shutil.rmtree(venv_directory)  # it takes about 1 GB, and pytest keeps recent temporary directories


def test_demo_servers_and_adapters_run_in_a_read_only_installation(user_environment, tmp_path):
    working_directory = tmp_path / "work"
    working_directory.mkdir()
    (working_directory / "book.txt").write_text("Dogs bark. Cats purr.\n" * 50)
    popen_arguments = {"cwd": working_directory, "env": user_environment}

    def run_program(*command):
        return subprocess.check_output([*DROP_CAPABILITIES, *command], text=True, timeout=300, **popen_arguments)

    def run_lexome(command_line):
        return run_program("lexome", *shlex.split(command_line))

    def classify_text(command_line):
        return json.loads(run_lexome(f"classify --json {command_line}"))["outcomes"].keys()

    assert re.search(r"jaccard +(0.99676 +){3}0.74017 +1.00000", run_lexome("demo"))
    serve_command = ["lexome", "serve", "--data", "served", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    with subprocess.Popen([*DROP_CAPABILITIES, *serve_command], **popen_arguments) as server_process:
        try:
            server_option = f"--server {wait_for_endpoint(working_directory / 'served').address}"
            run_lexome(f"learn book.txt --lemmas en --eta 0.05 -m book {server_option}")
            run_lexome(f"solve book.txt --lemmas en -m book {server_option}")
            run_lexome(f"export book.h5 -m book {server_option}")
            run_lexome(f"import book.h5 -m copy {server_option}")
            assert classify_text(f"'dogs bark' --scores solved -m copy {server_option}") == {"dog", "bark"}
            run_lexome(f"plot ranks dogs -o ranks.png -m copy {server_option}")
            assert (working_directory / "ranks.png").read_bytes().startswith(b"\x89PNG")
        finally:
            server_process.terminate()
    assert server_process.returncode == 0
    assert classify_text("'cats purr' -m book --data served") == {"cat", "purr"}  # through an embedded server
    assert run_program("python", "-c", ADAPTERS_SCRIPT).split() == ["b", "a", "c"]
    for read_only_directory in tmp_path / "home", tmp_path / "venv":
        assert not list(read_only_directory.rglob("*.nbi"))
