"""The option that names the output file of a figure."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lexome.io.atomic_write import atomic_write_path
from lexome_protos.errors import InvalidInputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FigureSaver = Callable[["Figure"], None]

_FIGURE_SUFFIXES = (".png", ".pdf", ".svg", ".eps", ".jpg", ".tiff")


def import_plots() -> Any:
    """Return the module `lexome.plots`, which is slow to import. Raise LexomeError if matplotlib is not installed."""
    return importlib.import_module("lexome.plots")


def create_figure_saver(
    output_path: Annotated[
        Path, typer.Option("--output", "-o", help=f"The image file to write: {', '.join(_FIGURE_SUFFIXES)}.")
    ],
) -> FigureSaver:
    """Return a function that writes a figure to `output_path`. The checks run now, before the figure is computed.

    Raises:
        LexomeError: matplotlib is not installed.
        InvalidInputError: The directory does not exist, or the suffix is not supported.
    """
    import_plots()
    suffix = output_path.suffix.lower()
    if suffix not in _FIGURE_SUFFIXES or not output_path.parent.is_dir():
        raise InvalidInputError(
            f"cannot write {output_path}: its directory must exist, and it must end in {', '.join(_FIGURE_SUFFIXES)}"
        )

    def save_figure(figure: "Figure") -> None:
        with atomic_write_path(output_path) as temporary_path, temporary_path.open("wb") as file:
            figure.savefig(file, format=suffix.removeprefix("."))

    return save_figure
