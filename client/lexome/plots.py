"""Figures of a model's results, including those of the paper. This module requires the extra `plot`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any, ParamSpec

import numpy as np
import pandas

from lexome.comparing import Comparison
from lexome.operations.comparison import DEFAULT_PLOT_METRICS, validate_metrics
from lexome.operations.experiment_items import require_column
from lexome.results import Classification, Evaluation, ExpectedRanks
from lexome_protos.errors import InvalidInputError, LexomeError

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter
except ImportError:
    raise LexomeError('plots require matplotlib: install Lexome with the extra "plot", or matplotlib itself') from None

_Parameters = ParamSpec("_Parameters")

STYLE: Any = {
    "text.parse_math": False,  # a label with dollar signs is not a formula
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.dpi": 150,
    "figure.constrained_layout.use": True,
    "font.size": 9,
}
_PANEL_WIDTH_INCHES = 3.8
_PANEL_HEIGHT_INCHES = 3.2
_LINE_STYLES = ["-", "--", ":", "-."]
_MARKERS = "osD^v"
_COLOR_COUNT = 10  # in matplotlib's default color cycle
_MAX_CURVE_COUNT = 40
_MAX_BIN_COUNT = 20
_MAX_RANK_LABEL_COUNT = 60
_MAX_UNCLIPPED_PAIR_COUNT = 500


def _apply_style(plot_function: Callable[_Parameters, Figure]) -> Callable[_Parameters, Figure]:
    """Decorate `plot_function` so that it runs with `STYLE`, without changing the user's matplotlib settings."""

    @functools.wraps(plot_function)
    def plot_with_style(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> Figure:
        with matplotlib.rc_context(STYLE):
            return plot_function(*arguments, **keywords)

    return plot_with_style


@_apply_style
def curves(table: pandas.DataFrame) -> Figure:
    """Plot learning curves, as in the paper's Figure 1.

    Args:
        table: The result of `Model.watch`, or some of its rows. It needs the columns `events_seen`, `input`,
            `outcome`, `scores` and `value`.

    Returns:
        A figure with a panel for each score type, and a curve for each pair of an input and an outcome.

    Raises:
        InvalidInputError: A column is missing or not numeric, or the table does not have 1 to 40 curves with values.
    """
    column_names = ["events_seen", "input", "outcome", "scores", "value"]
    table = table[[require_column(table, name) for name in column_names]].set_axis(column_names, axis=1)
    numeric_columns = {name: _parse_numeric_column(table, name) for name in ("events_seen", "value")}
    table = table.assign(**numeric_columns).dropna()
    curve_count = len(table[["input", "outcome"]].drop_duplicates())
    if not 0 < curve_count <= _MAX_CURVE_COUNT:
        raise InvalidInputError(
            f"a plot must have 1 to {_MAX_CURVE_COUNT} curves with values, got {curve_count}; select rows of the table"
        )
    inputs = list(table["input"].unique())
    outcomes = list(table["outcome"].unique())
    score_types = set(table["scores"])
    figure, panels = _create_panels(len(score_types), extra_width_inches=2.2, sharey="weight" not in score_types)
    lines_by_label = {}
    for panel, (score_type, rows) in zip(panels, table.groupby("scores", sort=False), strict=True):
        for (input_text, outcome), curve in rows.groupby(["input", "outcome"], sort=False):
            [line] = panel.plot(
                curve["events_seen"],
                curve["value"],
                color=f"C{outcomes.index(outcome)}",
                linestyle=_LINE_STYLES[inputs.index(input_text) % len(_LINE_STYLES)],
                linewidth=1.1,
            )
            lines_by_label[f"{outcome!s:.24} | {input_text!s:.28}"] = line
        panel.set_title(str(score_type))
        _format_event_axis(panel)
    column_count = 1 + len(lines_by_label) // 17
    figure.legend(
        lines_by_label.values(), lines_by_label.keys(), loc="outside right center", ncols=column_count, fontsize=8
    )
    return figure


@_apply_style
def comparison(compared: Comparison, metrics: Sequence[str] = DEFAULT_PLOT_METRICS) -> Figure:
    """Plot the test-then-train curves of several models.

    Args:
        compared: The result of `Client.compare`.
        metrics: The metrics to plot, from "rms_error", "jaccard", "precision", "recall" and "precision_at_1".

    Returns:
        A figure with a panel for each metric. A cross marks the last point of a model that failed.

    Raises:
        InvalidInputError: `metrics` is empty or has an unknown name.
    """
    metrics = validate_metrics(metrics)
    figure, panels = _create_panels(len(metrics))
    candidates = list(zip(compared.table["kind"], compared.table["failure"], strict=True))
    lines_by_label = {}
    for panel, metric in zip(panels, metrics, strict=True):
        for index, (candidate, failure) in enumerate(candidates):
            curve = compared.curves[compared.curves["kind"] == candidate]
            style: dict[str, Any] = {
                "color": f"C{index}",
                "linestyle": _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)],
                "linewidth": 1.1,
            }
            if isinstance(failure, str):
                style |= {"marker": "x", "markevery": [len(curve) - 1] if len(curve) else None}
            elif len(curve) == 1:
                style |= {"marker": "o"}
            [line] = panel.plot(curve["events"], curve[metric], **style)
            lines_by_label[f"{candidate:.60}"] = line
        low, high = compared.span(metric)
        margin = (high - low) / 20
        panel.set(ylabel=metric, xlim=(0, None), ylim=(low - margin, high + margin))
        _format_event_axis(panel)
    # A panel is about 45 characters wide, and a legend entry needs 8 in addition to its label.
    column_count = max(1, 45 * len(metrics) // (8 + max(map(len, lines_by_label))))
    figure.legend(
        lines_by_label.values(), lines_by_label.keys(), loc="outside lower center", ncols=column_count, fontsize=8
    )
    return figure


@_apply_style
def intruders(evaluations: Evaluation | Mapping[str, Evaluation]) -> Figure:
    """Plot the distribution of intruders over the events, as in the paper's Figure 2.

    Args:
        evaluations: A result of `Model.evaluate`, or a mapping of legend labels to evaluations.

    Returns:
        A figure with the quantiles, up to 0.95, of the number of intruders and of its ratio to the true outcomes.
    """
    figure, (count_panel, ratio_panel) = _create_panels(2)
    evaluations_by_label = {evaluations.scores: evaluations} if isinstance(evaluations, Evaluation) else evaluations
    for (label, evaluation), marker in zip(evaluations_by_label.items(), cycle(_MARKERS)):
        for panel, deciles in (count_panel, evaluation.intruder_deciles), (ratio_panel, evaluation.ratio_deciles):
            panel.plot(list(deciles)[:-1], list(deciles.values())[:-1], marker=marker, markersize=4, label=label)
    for panel, axis_label in (count_panel, "intruders"), (ratio_panel, "intruders for each true outcome"):
        panel.set_yscale("symlog", linthresh=1, linscale=0.5)
        panel.set(xlabel="quantile of the events", ylabel=axis_label, ylim=(-0.1, None))
        panel.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    count_panel.legend()
    return figure


@_apply_style
def ranks(expected: ExpectedRanks, observed: Classification, accepted: int | None = None) -> Figure:
    """Plot an input's highest scores against the mean scores of random inputs.

    Args:
        expected: The result of `Model.expected_ranks` for the input's number of cues.
        observed: The input's classification, usually with the rule `Top`. Each of its outcomes is plotted.
        accepted: The number of accepted outcomes, which a vertical line marks, or None for no line.

    Returns:
        A figure of the scores by rank, with a band of two standard errors around the expected ones.
    """
    observed_scores = list(observed.outcomes.values())
    rank_count = len(observed_scores)
    observed_ranks = np.arange(rank_count) + 1
    expected_scores = np.array(expected.mean[:rank_count])
    expected_ranks = observed_ranks[: len(expected_scores)]
    margins = 2 * np.array(expected.standard_error[:rank_count])
    figure, [panel] = _create_panels(1, extra_width_inches=min(8, rank_count / 12))
    panel.fill_between(expected_ranks, expected_scores - margins, expected_scores + margins, color="0.85")
    panel.plot(expected_ranks, expected_scores, color="0.4", label="expected, ± 2 standard errors")
    panel.plot(observed_ranks, observed_scores, "o", markersize=4, label="observed")
    if accepted is not None:
        panel.axvline(accepted + 0.5, color="C3", linestyle="--", linewidth=1, label="accepted up to here")
    if rank_count <= _MAX_RANK_LABEL_COUNT:
        tick_labels = [f"{outcome:.20}" for outcome in observed.outcomes]
        panel.set_xticks(observed_ranks, tick_labels, rotation=60, ha="right", rotation_mode="anchor")
    panel.set(xlabel="outcomes by rank", ylabel="score")
    panel.legend()
    return figure


@_apply_style
def similarity(table: pandas.DataFrame, rating: str) -> Figure:
    """Plot the ratings of pairs against their correlations, as in the paper's Figure 4.

    Args:
        table: The result of `Space.similarity`. Rows without a rating or a correlation are ignored.
        rating: The name of the column with the ratings.

    Returns:
        A scatter plot with the mean rating of each bin of correlations, and Spearman's coefficient in its title.

    Raises:
        InvalidInputError: A column is missing or not numeric, or fewer than two rows have both values.
    """
    columns = {
        "correlation": _parse_numeric_column(table, "correlation"),
        "rating": _parse_numeric_column(table, rating),
    }
    pairs = pandas.DataFrame(columns).dropna()
    pair_count = len(pairs)
    if pair_count < 2:
        raise InvalidInputError(f"at least two pairs must have both a rating and a correlation, got {pair_count}")
    correlations = pairs["correlation"]
    bin_count = min(_MAX_BIN_COUNT, pair_count // 5 + 1)
    bins = pairs.groupby((correlations.rank() - 1) * bin_count // pair_count)
    bin_centers = bins["correlation"].median()
    mean_ratings = bins["rating"].mean()
    margins = 2 * bins["rating"].sem()

    figure, [panel] = _create_panels(1)
    panel.scatter(correlations, pairs["rating"], s=5, color="0.7", linewidths=0)
    panel.fill_between(bin_centers, mean_ratings - margins, mean_ratings + margins, alpha=0.3, linewidth=0)
    panel.plot(bin_centers, mean_ratings, label="mean by bin, ± 2 standard errors")
    percentile_90 = float(correlations.quantile(0.9))
    panel.axvline(percentile_90, color="C3", linestyle="--", linewidth=1, label="90th percentile")
    spearman_rho = correlations.corr(pairs["rating"], "spearman")
    panel.set(xlabel="correlation", ylabel=rating, title=f"{pair_count:,} pairs, Spearman {spearman_rho:.2f}")
    if pair_count > _MAX_UNCLIPPED_PAIR_COUNT:  # a few outliers would otherwise compress the axis for all other pairs
        panel.set_xlim(*correlations.quantile([0.005, 0.98]))
        panel.set_xlabel("correlation, without the outer 2.5% of pairs")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _create_panels(panel_count: int, extra_width_inches: float = 0, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    """Return a figure and its single row of axes."""
    width_inches = _PANEL_WIDTH_INCHES * max(panel_count, 1.3) + extra_width_inches
    figure = Figure(figsize=(width_inches, _PANEL_HEIGHT_INCHES))
    return figure, list(figure.subplots(1, panel_count, squeeze=False, sharey=sharey)[0])


def _format_event_axis(panel: Axes) -> None:
    panel.set_xlabel("events")
    panel.xaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=StrMethodFormatter("{x:,.0f}"))


def _parse_numeric_column(table: pandas.DataFrame, name: str) -> Any:
    """Return the column `name` as a float array, with NaN for "" and "NA"."""
    column = table[require_column(table, name)]
    try:
        return pandas.to_numeric(column.mask(column.isin(["", "NA"]))).to_numpy(float)
    except ValueError as error:
        raise InvalidInputError(f"the column {name} must have numbers with a decimal point: {error}") from None
