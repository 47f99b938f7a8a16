"""Compare the speed of this checkout with that of another checkout, such as the last release.

python benchmarks/regression.py OTHER_CHECKOUT --corpus EVENTS --bibtex BIBTEX_TRAIN --text TEXT [--only PATTERN ...]

Each checkout runs in its own worker process with its own embedded server, using this interpreter's dependencies. For
each case, both workers run once to compile and load kernels, and then alternate. The ratio is this checkout's median
duration divided by the other's, so lower is better. Each range in parentheses is the minimum and the maximum; the
ratio's range is over the pairs of consecutive repeats. With the suggested inputs, a run takes a few minutes.
"""

import os
import re
import statistics
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from harness import create_parser
from regression_cases import CASES

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
SOURCE_DIRECTORY_NAMES = ["protos", "server", "client"]


class Worker:
    """The pipes to a process that runs regression_cases.py."""

    def __init__(self, process, checkout):
        self._process = process
        self._checkout = checkout

    def send_line(self, line):
        print(line, file=self._process.stdin, flush=True)

    def receive_line(self):
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"The worker for {self._checkout} exited with status {self._process.wait()}")
        return line.rstrip("\n")

    def time_repeat(self):
        self.send_line("repeat")
        return float(self.receive_line())

    def close_case(self):
        self.send_line("close")
        self.receive_line()


@contextmanager
def start_worker(checkout, input_paths):
    """Yield a `Worker` that imports Lexome from `checkout`, as do the processes that it starts."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LEXOME_")}
    environment["PYTHONPATH"] = os.pathsep.join(str(checkout / name) for name in SOURCE_DIRECTORY_NAMES)
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has cached bytecode
    environment["PYTHONIOENCODING"] = "utf-8"
    command = [sys.executable, BENCHMARKS_DIRECTORY / "regression_cases.py", *input_paths]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, encoding="utf-8", **pipes) as process:
        worker = Worker(process, checkout)
        package_path = Path(worker.receive_line())
        if not package_path.is_relative_to(checkout / "client"):
            sys.exit(f"{checkout} is not a checkout of Lexome: its worker imported {package_path}")
        yield worker


def time_case(case_name, workers, repeat_count):
    """Return each worker's `repeat_count` durations in seconds."""
    for worker in workers:
        worker.send_line(case_name)
        worker.time_repeat()  # warm-up
    durations = {worker: [] for worker in workers}
    for repeat_index in range(repeat_count):
        # The order alternates, so that a drift in the machine's speed affects both workers equally.
        for worker in reversed(workers) if repeat_index % 2 else workers:
            durations[worker].append(worker.time_repeat())
    for worker in workers:
        worker.close_case()
    return list(durations.values())


def format_durations(durations):
    return f"{statistics.median(durations) * 1e3:,.0f} ({min(durations) * 1e3:,.0f} to {max(durations) * 1e3:,.0f})"


def format_ratio(current_durations, other_durations):
    ratio = statistics.median(current_durations) / statistics.median(other_durations)
    pair_ratios = [current / other for current, other in zip(current_durations, other_durations, strict=True)]
    return f"{ratio:.2f} ({min(pair_ratios):.2f} to {max(pair_ratios):.2f})"


def parse_arguments():
    parser = create_parser(__doc__)
    parser.add_argument("other_checkout", type=Path)
    parser.add_argument("--corpus", type=Path, required=True, help="a pyndl event file of about 50,000 sentences")
    parser.add_argument("--bibtex", type=Path, required=True, help="Bibtex's training split, as a pyndl event file")
    parser.add_argument("--text", type=Path, required=True, help="raw text of about a million words")
    parser.add_argument("--only", nargs="+", default=[""], help="regular expressions to search for in the case names")
    parser.add_argument("--repeats", type=int, default=7, help="the number of timed repeats per case and checkout")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {arguments.repeats}")
    for path in arguments.corpus, arguments.bibtex, arguments.text:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def main():
    arguments = parse_arguments()
    case_names = [name for name in CASES if any(re.search(pattern, name, re.IGNORECASE) for pattern in arguments.only)]
    if not case_names:
        sys.exit(f"--only matches none of the cases: {'; '.join(CASES)}")
    input_paths = [arguments.corpus, arguments.bibtex, arguments.text]
    with (
        start_worker(BENCHMARKS_DIRECTORY.parent, input_paths) as current_worker,
        start_worker(arguments.other_checkout.resolve(), input_paths) as other_worker,
    ):
        print("| Case | This checkout, ms | Other checkout, ms | Ratio |\n|---|---|---|---|")
        for case_name in case_names:
            current, other = time_case(case_name, [current_worker, other_worker], arguments.repeats)
            columns = [case_name, format_durations(current), format_durations(other), format_ratio(current, other)]
            print(f"| {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
