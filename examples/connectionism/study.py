"""Code that all studies share: the command line, an embedded server, and the output of tables and figures."""

import argparse
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import lexome
from lexome import plots


class Study:
    """The client, the output directory and the scale of one run of a study."""

    def __init__(self, client, output_directory, scale=1.0):
        self.client = client
        self.output_directory = output_directory
        self.scale = scale

    def scale_count(self, full_count, minimum=1):
        """Return the number of seeds, epochs or sentences for this run, given the number in a full-size run."""
        return max(minimum, round(full_count * self.scale))

    @contextmanager
    def create_model(self, weights=None, **settings):
        """Yield a temporary model, which starts from `weights` if they are specified."""
        name = f"study-{uuid.uuid4().hex}"
        if weights is None:
            model = self.client.create(name, **settings)
        else:
            model = self.client.import_model(name, weights, **settings)
        try:
            yield model
        finally:
            model.delete()

    def write_table(self, name, table):
        """Save the DataFrame `table` as NAME.csv, and print it."""
        table.to_csv(self.output_directory / f"{name}.csv")
        print(f"\n{name}\n{table.to_string(float_format='{:.3f}'.format)}", flush=True)

    @contextmanager
    def create_figure(self, name, panel_count, panel_inches=(3.4, 2.8), **subplot_options):
        """Yield a row of axes, each of size `panel_inches` (width, height), and save the figure as NAME.png."""
        panel_width, panel_height = panel_inches
        with matplotlib.rc_context(plots.STYLE):
            figure = Figure(figsize=(panel_width * panel_count, panel_height))
            yield figure.subplots(1, panel_count, **subplot_options)
            figure.savefig(self.output_directory / f"{name}.png", dpi=100)


def compute_outputs(classify, inputs, output_units):
    """Return the scores of `output_units`, with shape (inputs, units). A unit that the model lacks scores 0.

    Args:
        classify: A model's `classify_many` or `classify_sequence`.
        inputs: The cues of each input.
        output_units: The outcome labels, in column order.
    """
    results = classify(inputs, rule=lexome.Top(10_000))
    return np.array([[result.outcomes.get(unit, 0) for unit in output_units] for result in results])


def compute_row_cosines(left, right):
    """Return the cosine similarity of each row of `left` with the same row of `right`."""
    return (left * right).sum(axis=1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)


def main(run_study, description, **path_help):
    """Parse the command line, and call `run_study(study, *paths)` with an embedded server.

    `path_help` maps the name of each positional path argument to its help text.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, help_text in path_help.items():
        parser.add_argument(name, type=Path, help=help_text)
    parser.add_argument("--out", type=Path, required=True, help="the output directory for the tables and the figure")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of seeds and training events")
    arguments = parser.parse_args()
    if not 0 < arguments.scale <= 100:
        parser.error(f"--scale must be in (0, 100], got {arguments.scale}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    paths = [getattr(arguments, name) for name in path_help]
    with tempfile.TemporaryDirectory(dir=arguments.out) as data_directory, lexome.open(data_directory) as client:
        run_study(Study(client, arguments.out, arguments.scale), *paths)
