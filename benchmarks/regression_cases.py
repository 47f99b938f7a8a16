"""The cases of regression.py, and the worker process that runs them against one checkout.

A case is a generator that prepares its state, and then yields the duration in seconds of one repeat each time that it
is advanced. Cases use public interfaces only, so that they run against any release.
"""

import gc
import itertools
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path

import lexome
from harness import consume_iterable, generate_model_name, time_call

QUERY_MODEL_EVENT_COUNT = 3000


class Workspace:
    """One worker's embedded server, input files and temporary directory."""

    def __init__(self, client, directory, corpus_path, bibtex_path, text_path):
        self.client = client
        self.directory = directory
        self.corpus_path = corpus_path
        self.bibtex_path = bibtex_path
        self.text_path = text_path

    @cached_property
    def bibtex_events(self):
        return list(lexome.read(self.bibtex_path))

    def read_corpus(self, event_count):
        return list(itertools.islice(lexome.read(self.corpus_path), event_count))

    @contextmanager
    def create_model(self, **settings):
        """Yield a model, and delete it afterwards so that its maintenance cannot disturb later measurements."""
        model = self.client.create(generate_model_name(), **settings)
        try:
            yield model
        finally:
            model.delete()

    @contextmanager
    def create_trained_model(self, events):
        with self.create_model() as model:
            model.learn(events, progress=False)
            model.checkpoint("trained")  # applies all pending updates
            yield model


def repeat_call(function, *args, **kwargs):
    while True:
        yield time_call(function, *args, **kwargs)


def time_python_process(_workspace, arguments):
    return repeat_call(subprocess.run, [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def time_embedded_start(workspace):
    """Start a server on a directory with one small model, classify, and stop the server."""
    data_directory = workspace.directory / "embedded"
    with lexome.open(data_directory) as client:
        client.create("small").learn([("Mary died", ["MARY", "DIE"])])

    def open_and_classify():
        with lexome.open(data_directory) as client:
            client.model("small").classify("Mary")

    yield from repeat_call(open_and_classify)


def time_event_file_read(workspace):
    return repeat_call(lambda: consume_iterable(lexome.read(workspace.corpus_path)))


def time_text_read(workspace):
    return repeat_call(lambda: consume_iterable(lexome.read(workspace.text_path)))


def time_learning(workspace, get_events, **settings):
    """Learn `get_events()` with a new model in each repeat."""
    while True:
        with workspace.create_model(**settings) as model:
            seconds = time_call(model.learn, get_events(), progress=False)
        yield seconds


def time_corpus_file_learning(workspace, **settings):
    return time_learning(workspace, lambda: lexome.read(workspace.corpus_path), **settings)


def time_corpus_prefix_learning(workspace, event_count):
    events = workspace.read_corpus(event_count)
    return time_learning(workspace, lambda: events)


def time_bibtex_learning(workspace, epoch_count, **settings):
    events = workspace.bibtex_events * epoch_count
    return time_learning(workspace, lambda: events, **settings)


def time_single_event_learning(workspace, call_count):
    with workspace.create_trained_model(workspace.bibtex_events) as model:
        events = workspace.bibtex_events[:call_count]
        yield from repeat_call(lambda: [model.learn([event], progress=False) for event in events])


def time_classify(workspace, call_count):
    with workspace.create_trained_model(workspace.bibtex_events) as model:
        inputs = [cues for cues, _ in workspace.bibtex_events[:call_count]]
        yield from repeat_call(lambda: [model.classify(cues) for cues in inputs])


def time_classify_many(workspace):
    events = workspace.read_corpus(QUERY_MODEL_EVENT_COUNT)
    with workspace.create_trained_model(events) as model:
        inputs = [cues for cues, _ in events]
        yield from repeat_call(lambda: consume_iterable(model.classify_many(inputs)))


def time_evaluate(workspace):
    events = workspace.read_corpus(QUERY_MODEL_EVENT_COUNT)
    with workspace.create_trained_model(events) as model:
        yield from repeat_call(model.evaluate, events, progress=False)


def time_checkpoint(workspace):
    events = workspace.read_corpus(QUERY_MODEL_EVENT_COUNT)
    with workspace.create_trained_model(events) as model:
        while True:
            model.learn(events[:1], progress=False)  # an unchanged model is not written again
            yield time_call(model.checkpoint, "latest")


def time_restore(workspace):
    events = workspace.read_corpus(QUERY_MODEL_EVENT_COUNT)
    with workspace.create_trained_model(events) as model:
        while True:
            model.learn(events[:1], progress=False)  # an unchanged model is not loaded again
            yield time_call(model.restore, "trained", discard=True)


CASES = {
    "import lexome": partial(time_python_process, arguments=["-c", "import lexome"]),
    "lexome --help": partial(time_python_process, arguments=["-m", "lexome", "--help"]),
    "embedded start, classify and stop": time_embedded_start,
    "read the corpus file": time_event_file_read,
    "read the text file": time_text_read,
    "W alone, the corpus file": partial(time_corpus_file_learning, eta_d=0),
    "option 2, Bibtex × 10": partial(time_bibtex_learning, epoch_count=10),
    "option 2, the first 5,000 corpus events": partial(time_corpus_prefix_learning, event_count=5000),
    "Kalman, Bibtex × 4": partial(time_bibtex_learning, epoch_count=4, d_rule="kalman", eta_d=1),
    "delta, Bibtex × 8": partial(time_bibtex_learning, epoch_count=8, kind="delta", eta=0.01),
    "backprop, Bibtex × 4": partial(time_bibtex_learning, epoch_count=4, kind="backprop", eta=0.01),
    "srn, Bibtex × 4": partial(time_bibtex_learning, epoch_count=4, kind="srn", eta=0.01),
    "competitive, Bibtex × 8": partial(time_bibtex_learning, epoch_count=8, kind="competitive", clusters=50),
    "learn one event, 300 calls": partial(time_single_event_learning, call_count=300),
    "classify, 1,000 calls": partial(time_classify, call_count=1000),
    "classify_many, 3,000 corpus events": time_classify_many,
    "evaluate, 3,000 corpus events": time_evaluate,
    "checkpoint after 3,000 corpus events": time_checkpoint,
    "restore after 3,000 corpus events": time_restore,
}


def serve_case(workspace, case_name):
    """Run one repeat of a case for each line "repeat" on standard input, until any other line."""
    with closing(CASES[case_name](workspace)) as durations:
        while input() == "repeat":
            gc.collect()
            print(next(durations), flush=True)
    print("closed", flush=True)


def main():
    """Print the path of the imported package, and then serve the case that each line of standard input names."""
    input_paths = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as directory, lexome.open(Path(directory, "data")) as client:
        workspace = Workspace(client, Path(directory), *input_paths)
        print(lexome.__file__, flush=True)
        for line in sys.stdin:
            serve_case(workspace, line.rstrip("\n"))


if __name__ == "__main__":
    main()
