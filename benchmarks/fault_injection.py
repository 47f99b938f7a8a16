"""Fail each file operation of each operation that writes, lose power at each, and compare with the reference.

python benchmarks/fault_injection.py [--operations NAME...] [--faults NAME...] [--sample-size N] [--jobs N]

It prints the number of cases by operation and fault, and their total. Each failed case is printed to stderr, with the
options that repeat it.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from storage_faults.sweep import Selection, run_parallel_sweep


def parse_arguments():
    """Return the Selection and the number of worker processes."""
    default = Selection()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--operations", nargs="+", choices=default.operations, default=default.operations)
    parser.add_argument("--faults", nargs="+", choices=default.faults, default=default.faults)
    parser.add_argument("--indices", nargs="+", type=int, help="of the file operations; -1 is the last")
    parser.add_argument("--sample-size", type=int, help="random cases for each operation, instead of all")
    parser.add_argument("--seed", type=int, default=default.seed, help="for the sample and for partial power losses")
    parser.add_argument("--jobs", type=int, default=1, help="the number of operations to run in parallel")
    arguments = vars(parser.parse_args())
    job_count = arguments.pop("jobs")
    return Selection(**arguments), job_count


def print_row(label, results, faults):
    case_counts = Counter(result.fault for result in results)
    cells = [
        *(case_counts[fault] for fault in faults),
        len(results),
        sum(bool(result.failures) for result in results),
        sum(result.lost_event_count for result in results),
        sum(result.doubled_event_count for result in results),
    ]
    print(f"| {label} |", " | ".join(f"{cell:,}" for cell in cells), "|", flush=True)


def main():
    selection, job_count = parse_arguments()
    headings = ["Operation", *selection.faults, "Cases", "Failed", "Events lost", "Events doubled"]
    print("|", " | ".join(headings), "|")
    print("|---" * len(headings) + "|")
    all_results = []
    for operation, operation_results in run_parallel_sweep(selection, job_count):
        results = []
        for result in operation_results:
            if result.failures:
                print(result, file=sys.stderr)
            if result.call is not None or result.failures:  # a run that ended before its fault is not a case
                results.append(result)
        print_row(operation, results, selection.faults)
        all_results += results
    print_row("All", all_results, selection.faults)
    return int(any(result.failures for result in all_results))


if __name__ == "__main__":
    sys.exit(main())
