"""Compare learning from a file with pyndl and Vowpal Wabbit on the same events.

python benchmarks/baselines.py CORPUS BIBTEX_TRAIN
"""

import gzip
import statistics
import tempfile
from itertools import islice
from pathlib import Path

import vowpalwabbit
from pyndl import ndl

import lexome
from harness import (
    create_parser,
    generate_model_name,
    measure_matmul_flops,
    print_report_header,
    print_row,
    start_server,
    time_call,
    time_median,
)

REPEAT_COUNT = 5


def write_event_file(path, events):
    with gzip.open(path, "wt", encoding="utf-8", compresslevel=1) as file:
        file.write("cues\toutcomes\n")
        file.writelines(f"{'_'.join(cues)}\t{'_'.join(outcomes)}\n" for cues, outcomes in events)


def time_lexome(client, path, **settings):
    """Return the median seconds from opening the file to the last acknowledgement, on a new model."""
    durations = []
    for _ in range(REPEAT_COUNT):
        model = client.create(generate_model_name(), **settings)
        durations.append(time_call(model.learn, lexome.read(path), progress=False))
        model.delete()
    return statistics.median(durations)


def time_vowpal_wabbit(path, events, hash_bit_count=None):
    """Write `events` to `path` in Vowpal Wabbit's format with integer labels, and return its median seconds.

    By default, `hash_bit_count` is large enough that no weights collide.
    """
    cue_ids = {}
    outcome_ids = {}
    with path.open("w") as file:
        for cues, outcomes in events:
            labels = ",".join(str(outcome_ids.setdefault(outcome, len(outcome_ids))) for outcome in outcomes)
            features = " ".join(str(cue_ids.setdefault(cue, len(cue_ids))) for cue in cues)
            file.write(f"{labels} | {features}\n")
    hash_bit_count = hash_bit_count or len(outcome_ids).bit_length() + len(cue_ids).bit_length()
    flags = ["--multilabel_oaa", str(len(outcome_ids)), "-b", str(hash_bit_count), "-d", str(path), "--quiet"]
    return time_median(lambda: vowpalwabbit.Workspace(arg_list=flags).finish(), 3)


def estimate_matmul_seconds(events):
    """Return the time for 4 m² operations per event, with m outcomes so far, at the speed of a large product."""
    distinct_outcomes = set()
    flop_count = 0
    for _, outcomes in events:
        distinct_outcomes.update(outcomes)
        flop_count += 4 * len(distinct_outcomes) ** 2
    return flop_count / measure_matmul_flops()


def print_comparison(title, event_count, seconds, seconds_by_baseline):
    for name, baseline_seconds in seconds_by_baseline.items():
        baseline_text = f"{name}: {event_count / baseline_seconds:,.0f}"
        print_row(title, f"{event_count / seconds:,.0f} events/s", baseline_text, baseline_seconds / seconds)


def compare_with_pyndl(client, directory, events):
    path = directory / "events.tab.gz"
    write_event_file(path, events)
    seconds = time_lexome(client, path, eta_d=0)
    pyndl_seconds = time_call(ndl.ndl, str(path), 0.1, (0.01, 0.01), method="openmp", n_jobs=2, remove_duplicates=True)
    print_comparison(f"W alone, first {len(events):,} events", len(events), seconds, {"pyndl, 2 jobs": pyndl_seconds})


def compare_on_corpus(client, directory, events):
    path = directory / "events.tab.gz"
    write_event_file(path, events)
    seconds = time_lexome(client, path)
    seconds_by_baseline = {
        "Vowpal Wabbit": time_vowpal_wabbit(directory / "events.vw", events),
        "Vowpal Wabbit with its default 2¹⁸ weights": time_vowpal_wabbit(directory / "events.vw", events, 18),
        "the matrix products only": estimate_matmul_seconds(events),
    }
    print_comparison(f"Option 2, first {len(events):,} events", len(events), seconds, seconds_by_baseline)


def compare_on_bibtex(client, directory, events):
    path = directory / "events.tab.gz"
    write_event_file(path, events)
    seconds = time_lexome(client, path)
    seconds_by_baseline = {"Vowpal Wabbit": time_vowpal_wabbit(directory / "events.vw", events)}
    print_comparison(f"Option 2, Bibtex, {len(events):,} events", len(events), seconds, seconds_by_baseline)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("corpus", type=Path, help="a pyndl event file with at least 50,000 events")
    parser.add_argument("bibtex", type=Path, help="Bibtex's training split, as a pyndl event file")
    arguments = parser.parse_args()
    print_report_header()
    with tempfile.TemporaryDirectory() as directory_name, start_server(Path(directory_name, "data")) as server:
        directory = Path(directory_name)
        corpus_events = list(islice(lexome.read(arguments.corpus), 50_000))
        compare_with_pyndl(server.client, directory, corpus_events)
        compare_on_corpus(server.client, directory, corpus_events[:10_000])
        for epoch_count in 1, 10:
            compare_on_bibtex(server.client, directory, list(lexome.read(arguments.bibtex)) * epoch_count)


if __name__ == "__main__":
    main()
