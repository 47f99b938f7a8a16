"""The manual's examples run, its commands exist, and its links resolve.

Each page's `python` and `sh` blocks run in order, in a temporary directory, against real servers. Blocks need no
marker: `SKIP_REASONS_BY_PATTERN` recognizes those that cannot run in a test.

To run the pages of another checkout, such as the last release, against this checkout's code, set the environment
variable LEXOME_DOCS_CHECKOUT to its root directory.
"""

import gzip
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

import lexome
from lexome.cli import app
from lexome.client import DEFAULT_ADDRESS
from processes import wait_until

PROJECT_ROOT = Path(__file__).parents[2]
DOCS_ROOT = Path(os.environ.get("LEXOME_DOCS_CHECKOUT", PROJECT_ROOT))
README = DOCS_ROOT / "README.md"
PAGE_PATTERNS = ("CHANGELOG.md", "docs/*.md", "examples/*/README.md")
PAGES = [README, *sorted(page for pattern in PAGE_PATTERNS for page in DOCS_ROOT.glob(pattern))]

SKIP_REASONS_BY_PATTERN = {
    r"^(make|pip|pytest|\.ci/run)\b": "installs or tests the project",
    r"\bnpm install\b": "downloads Node.js packages",
    r"^docker\b": "needs a Docker engine",
    r"^ray\b|--ray\b|tests/isolate": "needs a Ray cluster",
    r"--device\b": "needs PyTorch or a GPU",
    r"\bpython (benchmarks|examples)/": "takes minutes, or needs a corpus",
}
# Each command succeeds if the optional program is usable.
PROBE_COMMANDS_BY_PROGRAM = {"grpcurl": "grpcurl -version", "Rscript": "Rscript -e 'library(ncdf4)'"}
EVENT_FILE_CONTENTS = (PROJECT_ROOT / "examples/animals.tab").read_bytes()
# Files that the examples expect the user to have.
INPUT_FILES = {
    "events.tab": EVENT_FILE_CONTENTS,
    "bibtex.tab.gz": gzip.compress(EVENT_FILE_CONTENTS),
    "book.txt": b"The dogs bark at the cats. The cats purr, and the dogs sleep.\n" * 20,
    "from-r.csv": '"","Cues","Outcomes","Frequency"\n"1","#ca_caf_afé_fé#","CAFÉ",3\n'.encode("cp1252"),
}
# Prepended to a Python block that uses `client` without defining it.
FRAGMENT_PREAMBLE = "import lexome; client = lexome.open('models'); events = lexome.read('events.tab')\n"
SERVE_COMMAND_PATTERN = re.compile(r"^(lexome serve\b.*?)(?: *&)?(?: +#.*)?$", re.MULTILINE)
LOCAL_ADDRESS_PATTERN = re.compile(r"(127\.0\.0\.1|0\.0\.0\.0|localhost):\d+")
EXAMPLE_TIMEOUT_SECONDS = 300


def get_relative_path(page):
    return page.relative_to(DOCS_ROOT).as_posix()


def parse_tokens(page):
    """Return the page's block and inline Markdown tokens, in document order."""
    block_tokens = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    return [token for block_token in block_tokens for token in (block_token, *(block_token.children or ()))]


def find_code_blocks(page):
    return [token for token in parse_tokens(page) if token.type == "fence" and token.info in ("python", "sh")]


def extract_command_text(page):
    """Return the page's inline code and `sh` blocks, with each command on one line."""
    snippets = [token.content for token in parse_tokens(page) if token.type == "code_inline" or token.info == "sh"]
    return "\n".join(snippets).replace("\\\n", "")


def find_skip_reason(code):
    """Return why `code` cannot run on this machine, or None if it can."""
    for pattern, reason in SKIP_REASONS_BY_PATTERN.items():
        if re.search(pattern, code, re.MULTILINE):
            return reason
    for program, probe_command in PROBE_COMMANDS_BY_PROGRAM.items():
        if program in code and subprocess.run(probe_command, shell=True, capture_output=True).returncode:
            return f"needs {program}"
    return None


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def stop_process_group(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def assert_documented_numbers_printed(code, output):
    """Check each comment that consists of a decimal number: `output` must have a number that rounds to it."""
    printed_numbers = [float(number) for number in re.findall(r"-?\d+\.\d+", output)]
    for expected in re.findall(r"  # (-?\d+\.\d+)$", code, re.MULTILINE):
        decimal_count = len(expected.partition(".")[2])
        assert expected in [f"{number:.{decimal_count}f}" for number in printed_numbers]


class ExampleRunner:
    """Runs a page's code blocks as a user would at the root of a clone, with free ports instead of documented ones."""

    def __init__(self, working_directory, exit_stack):
        self._working_directory = working_directory
        self._exit_stack = exit_stack
        self._server_address = None
        self._server_process = None
        for name in "examples", "protos":
            shutil.copytree(
                PROJECT_ROOT / name, working_directory / name, ignore=shutil.ignore_patterns("node_modules")
            )
        for name, contents in INPUT_FILES.items():
            (working_directory / name).write_bytes(contents)
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("LEXOME_")} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": working_directory / "home",
            "XDG_DATA_HOME": working_directory / "home",
        }

    def run_block(self, language, code):
        """Run a `python` or `sh` block. A `lexome serve` line starts a server that later blocks also use."""
        assert "connect()" not in code, "connect() without an address would reach any server on the default port"
        if language == "python":
            is_fragment = "client." in code and not re.search(r"as client|client =", code)
            self._run_script([sys.executable, "-c"], FRAGMENT_PREAMBLE + code if is_fragment else code)
            return
        for index, part in enumerate(SERVE_COMMAND_PATTERN.split(code.replace("\\\n", ""))):
            is_serve_command = index % 2 == 1  # `split` returns the captured commands at odd indices
            if is_serve_command:
                self._start_server(part)
            elif part.strip():
                self._run_script(["bash", "-euo", "pipefail", "-c"], part)

    def _run_script(self, interpreter, code):
        code_without_comments = re.sub(" # .*", "", code)
        if not self._server_process and DEFAULT_ADDRESS in code_without_comments:
            self._start_server("lexome serve --data server-data")
        process = self._start_process(interpreter, code, stdout=subprocess.PIPE, text=True)
        output = process.communicate(timeout=EXAMPLE_TIMEOUT_SECONDS)[0]
        assert process.returncode == 0, f"{code}\n{output}"
        assert_documented_numbers_printed(code, output)

    def _start_server(self, command):
        if self._server_process:
            stop_process_group(self._server_process)
        self._server_address = find_free_address()
        self._environment["LEXOME_LISTEN"] = self._server_address
        self._server_process = self._start_process(["bash", "-c"], f"exec {command}")
        wait_until(lambda: self._server_process.poll() is not None or self._is_server_healthy())
        assert self._server_process.poll() is None, command

    def _is_server_healthy(self):
        with (
            suppress(lexome.UnavailableError, lexome.DeadlineExceededError),
            lexome.connect(self._server_address) as client,
        ):
            return client.healthy()
        return False

    def _start_process(self, interpreter, code, **popen_options):
        process = subprocess.Popen(
            [*interpreter, LOCAL_ADDRESS_PATTERN.sub(self._substitute_address, code)],
            cwd=self._working_directory,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            process_group=0,
            **popen_options,
        )
        self._exit_stack.callback(stop_process_group, process)
        return process

    def _substitute_address(self, match):
        """Map the default address to the test server's, and any other address to an ephemeral port."""
        if match[0] == DEFAULT_ADDRESS and self._server_address:
            return self._server_address
        return "127.0.0.1:0"


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=get_relative_path)
def test_examples_run(page, tmp_path, subtests):
    with ExitStack() as exit_stack:
        runner = ExampleRunner(tmp_path, exit_stack)
        for block in find_code_blocks(page):
            line_number = block.map[0] + 1
            with subtests.test(f"line {line_number}"):
                skip_reason = find_skip_reason(block.content)
                if skip_reason:
                    pytest.skip(f"{get_relative_path(page)}:{line_number} {skip_reason}")
                runner.run_block(block.info, block.content)


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_commands_and_flags_exist(page):
    """This includes commands in inline code, and in blocks that `test_examples_run` skips."""
    for command_line in re.findall(r"\blexome ([a-z][^|>&#\n]*)", extract_command_text(page)):
        command = typer.main.get_command(app)
        arguments = command_line.split()
        while arguments and hasattr(command, "commands"):
            assert arguments[0] in command.commands, command_line
            command = command.commands[arguments.pop(0)]
        known_flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        used_flags = {argument.partition("=")[0] for argument in arguments if re.match("--?[a-z]", argument)}
        assert used_flags <= known_flags | {"--help"}, command_line


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_scripts_in_commands_exist(page):
    command_lines = re.findall(r"\b(?:python|pytest) .*", extract_command_text(page))
    script_paths = re.findall(r"[\w/]+\.py\b", "\n".join(command_lines))
    assert [path for path in script_paths if not (DOCS_ROOT / path).exists()] == []


def find_documented_names(page):
    """Return the first word of each inline code span."""
    return {re.match(r"[\w-]*", token.content)[0] for token in parse_tokens(page) if token.type == "code_inline"}


def test_every_command_is_documented():
    command_names = set(typer.main.get_command(app).commands)
    assert command_names - find_documented_names(DOCS_ROOT / "docs/cli.md") == set()


def test_every_public_method_is_documented():
    method_names = {name for name in [*vars(lexome.Client), *vars(lexome.Model)] if not name.startswith("_")}
    assert method_names - find_documented_names(DOCS_ROOT / "docs/python.md") == set()


def find_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    tokens = parse_tokens(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_relative_links(page):
    targets = [token.attrGet("href") or token.attrGet("src") for token in parse_tokens(page)]
    return [target for target in targets if target and "://" not in target]


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in find_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_links_resolve(page):
    assert [link for link in find_relative_links(page) if not is_valid_link(page, link)] == []


def test_readme_links_to_every_page():
    expected_links = {get_relative_path(page) for page in PAGES if page != README}
    assert expected_links - set(find_relative_links(README)) == set()
