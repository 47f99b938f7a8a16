"""Recording on an exception how much of a learning call was completed before it."""

from contextlib import suppress
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    import pandas


class _PartialResult(Protocol):
    learned: int
    rows: "pandas.DataFrame | None"


def attach_partial_result(error: BaseException, *, learned_count: int, rows: "pandas.DataFrame | None") -> None:
    """Set the attributes `learned` and `rows` of `error`, which may also be an interrupt or a source's exception."""
    partial_result = cast(_PartialResult, error)
    with suppress(AttributeError):  # a user's exception may be immutable, and must still propagate
        partial_result.learned = learned_count
        partial_result.rows = rows


def add_learned_count_note(interrupt: BaseException, learned_count: int) -> None:
    interrupt.add_note(f"At least {learned_count:,} events were learned, and remain in the model.")
