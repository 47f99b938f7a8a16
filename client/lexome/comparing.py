"""The result of a comparison of models. Users' pickles of `Comparison` refer to this module by name."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas

_MAX_PEAK_TO_MEDIAN_RATIO = 3


@dataclass(frozen=True)
class Comparison:
    """The result of `Client.compare`.

    The metrics are `rms_error`, `jaccard`, `precision`, `recall` and `precision_at_1`.

    Attributes:
        table: One row for each candidate. The columns are `kind` (its name), `events` (the number learned), each
            metric over all events, each metric over the last tenth with the prefix `final_`, `seconds`, and `failure`
            (the reason why the candidate stopped early, if it did).
        curves: One row for each point of each candidate. The columns are `kind`, `events` (the number learned so far),
            and each metric over the events since the previous point.
    """

    table: "pandas.DataFrame"
    curves: "pandas.DataFrame" = field(repr=False)

    def span(self, metric: str) -> tuple[float, float]:
        """Compute the axis limits for a plot of one metric's curves.

        A candidate whose peak `rms_error` exceeds three times the median peak does not affect the upper limit, so
        that it does not flatten the other curves.

        Args:
            metric: The name of a metric.

        Returns:
            The lower and the upper limit, which differ even if the curves are constant or empty.

        Raises:
            KeyError: `metric` is not a column of `curves`.
        """
        peaks = self.curves.groupby("kind")[metric].max().dropna()
        median_peak = peaks.quantile(0.5, "lower") if metric == "rms_error" else 0
        if median_peak > 0:
            peaks = peaks[peaks <= _MAX_PEAK_TO_MEDIAN_RATIO * median_peak]
        lower_limit = float(self.curves[metric].min())
        upper_limit = float(peaks.max())
        if lower_limit < upper_limit:
            return lower_limit, upper_limit
        return 0, upper_limit if upper_limit > 0 else 1
