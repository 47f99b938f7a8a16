"""The plot functions."""

import pandas

from lexome import plots


def test_plot_does_not_interpret_labels_as_markup(tmp_path):
    table = pandas.DataFrame(
        {"events_seen": [0, 1], "input": r"$\invalid$", "outcome": "_A", "scores": "weight", "value": 1}
    )
    figure = plots.curves(table)
    figure.savefig(tmp_path / "plot.png")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [r"_A | $\invalid$"]
