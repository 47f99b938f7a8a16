"""Compare reading and writing events with pyndl, and compare the file formats.

python benchmarks/event_io.py CORPUS TEXT
"""

import tempfile
import warnings
from itertools import islice
from pathlib import Path

from pyndl import count, io, preprocess
from xopen import xopen

import lexome
from harness import consume_iterable, create_parser, print_report_header, print_row, time_call

# The arguments of pyndl's create_event_file that correspond to each of Lexome's text units.
PYNDL_OPTIONS = {
    "line": {"event_structure": "line", "context_structure": "line"},
    "window": {},
    "neighbours": {"event_structure": "word_to_word", "event_options": (2, 2), "cue_structure": "word_to_word"},
}
# pyndl cannot split sentences, so lines are the closest baseline.
UNITS_BY_BASELINE = {"line": ["line", "sentence"], "window": ["window"], "neighbours": ["neighbours"]}


def print_comparison(title, seconds, baseline_name, baseline_seconds):
    print_row(title, f"{seconds:.2f} s", f"{baseline_name}: {baseline_seconds:.2f} s", baseline_seconds / seconds)


def time_packed_read(path, **options):
    """Return the seconds to read a file into the packed form that `learn` sends."""
    return time_call(consume_iterable, lexome.read(path, **options).iter_packed())


def benchmark_event_file(path):
    pyndl_seconds = time_call(consume_iterable, io.events_from_file(path))
    pyndl_seconds += time_call(count.cues_outcomes, path, n_jobs=2)
    baseline_name = "reading and counting"
    print_comparison("An event file, as `learn` reads it", time_packed_read(path), baseline_name, pyndl_seconds)
    seconds = time_call(consume_iterable, lexome.read(path))
    print_comparison("An event file, as lists of labels", seconds, baseline_name, pyndl_seconds)


def benchmark_text(source_path, directory):
    text_path = directory / "text.txt"
    with xopen(source_path, "rb") as file:
        text_path.write_bytes(file.read())
    for baseline_unit, options in PYNDL_OPTIONS.items():
        output_path = directory / f"{baseline_unit}.gz"
        pyndl_seconds = time_call(preprocess.create_event_file, text_path, output_path, lower_case=True, **options)
        baseline_name = f"create_event_file, by {baseline_unit}"
        for unit in UNITS_BY_BASELINE[baseline_unit]:
            write_seconds = time_call(lexome.write, lexome.read(text_path, unit=unit), directory / "lexome.tab.gz")
            read_seconds = time_packed_read(text_path, unit=unit)
            print_comparison(f"Text by {unit}, as `learn` reads it", read_seconds, baseline_name, pyndl_seconds)
            print_comparison(f"Text by {unit}, to a gzipped event file", write_seconds, baseline_name, pyndl_seconds)


def write_r_csv(events, path):
    """Write `events` as R's write.csv does, with quotes and row names."""
    with path.open("w", encoding="utf-8") as file:
        file.write('"","Cues","Outcomes","Frequency"\n')
        for index, (cues, outcomes) in enumerate(events):
            file.write(f'"{index}","{"_".join(cues)}","{"_".join(outcomes)}",1\n')


def write_libsvm(events, path):
    label_ids = {}
    with path.open("w") as file:
        for cues, outcomes in events:
            labels = ",".join(str(label_ids.setdefault(outcome, len(label_ids))) for outcome in outcomes)
            features = "".join(f" {label_ids.setdefault(cue, len(label_ids))}:1" for cue in cues)
            file.write(f"{labels}{features}\n")


def benchmark_formats(events, directory):
    pyndl_path = directory / "events.tab"
    lexome.write(events, pyndl_path)
    pyndl_format_seconds = time_packed_read(pyndl_path)
    writers = {"events.csv": write_r_csv, "events.jsonl": lexome.write, "events.svm": write_libsvm}
    for file_name, write_events in writers.items():
        write_events(events, directory / file_name)
        seconds = time_packed_read(directory / file_name)
        print_comparison(f"{len(events):,} events in {file_name}", seconds, "pyndl's format", pyndl_format_seconds)
    seconds = time_packed_read(pyndl_path, shuffle=0)
    print_comparison(f"{len(events):,} events, shuffled", seconds, "in order", pyndl_format_seconds)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("corpus", type=Path, help="a gzipped pyndl event file")
    parser.add_argument("text", type=Path, help="raw text with one paragraph per line")
    arguments = parser.parse_args()
    print_report_header()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        benchmark_event_file(arguments.corpus)
        benchmark_text(arguments.text, Path(directory))
        benchmark_formats(list(islice(lexome.read(arguments.corpus), 100_000)), Path(directory))


if __name__ == "__main__":
    main()
