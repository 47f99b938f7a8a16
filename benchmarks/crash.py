"""Kill the server repeatedly while several producers send events, and compare each model with the reference.

python benchmarks/crash.py [--kills 200]
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from crash_harness import TOLERANCE, run_crash_test


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    report = run_crash_test(parser.parse_args().kills)
    phase_counts = ", ".join(f"{count} in {phase}" for phase, count in report.kill_counts.items())
    print(f"{report.kill_counts.total()} kills: {phase_counts}")
    print(
        f"{report.event_count:,} events, {report.lost_count} lost, {report.duplicated_count} duplicated; "
        f"W and D within {report.max_difference:.0e} of the reference"
    )
    sys.exit(bool(report.lost_count or report.duplicated_count or report.max_difference > TOLERANCE))


if __name__ == "__main__":
    main()
