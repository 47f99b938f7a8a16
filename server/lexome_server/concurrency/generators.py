"""Conversions between plain functions and generators that yield between their steps and return a result."""

from collections.abc import Callable, Generator
from typing import Never, TypeVar

Result = TypeVar("Result")


def call_as_generator(function: Callable[[], Result]) -> Generator[Never, None, Result]:
    """Return a generator that yields nothing, and whose only step calls `function` and returns its result."""
    yield from ()
    return function()


def run_to_completion(generator: Generator[object, None, Result]) -> Result:
    """Exhaust `generator`, discard what it yields, and return its return value."""
    try:
        while True:
            next(generator)
    except StopIteration as stop:
        result: Result = stop.value
        return result
