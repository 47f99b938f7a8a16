"""The options of the commands that read events."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

import lexome
from lexome.cli.options.groups import create_optional_parameter, set_parameters
from lexome.cli.output import print_notice
from lexome.io.event_source import EventSource
from lexome.io.options import OPTION_FIELDS, OPTION_SPECS, ReaderOptions
from lexome.io.sources import InvalidLineError
from lexome.operations import experiment_items, stored_reader_options
from lexome.packing import EventLike
from lexome_protos.errors import InvalidInputError


class EventReader:
    """Opens files with a command's reader options, and prints the resulting notices.

    Attributes:
        explicit_keywords: The options that the user specified, as keywords of `lexome.read`.
        options: The same options, with the defaults for all others.
    """

    def __init__(self, explicit_keywords: dict[str, Any]) -> None:
        self.explicit_keywords = explicit_keywords
        self.options = ReaderOptions.from_keywords(explicit_keywords)
        self._opened_sources: list[EventSource] = []

    def open_events(self, paths: list[str]) -> EventSource:
        """Open `paths` without applying the stored options of any model."""
        events = lexome.read(*paths, **self.explicit_keywords)
        self._opened_sources.append(events)
        return events

    def open_for_evaluation(self, paths: list[str], model: lexome.Model) -> EventSource:
        """Open `paths` with the stored options of `model`, which will not learn the events."""
        events = self.open_events(paths)
        self.configure_for_evaluation(events, model)
        return events

    def read_word_lists(self, paths: list[str]) -> list[EventLike]:
        """Return one event for each word in the word lists or tables at `paths`."""
        tables = (lexome.read_table(path, encoding=self.options.encoding) for path in paths)
        return [event for table in tables for event in experiment_items.to_events(table)]

    def configure_for_training(self, events: EventSource, model: lexome.Model) -> None:
        stored_reader_options.configure_for_training(model, events, self.explicit_keywords)

    def configure_for_evaluation(self, events: EventSource, model: lexome.Model) -> None:
        min_count = stored_reader_options.configure_for_evaluation(model, events, self.explicit_keywords)
        _print_hapax_notice("Unknown outcomes", min_count)

    @contextmanager
    def configure_for_equilibrium(self, events: EventSource, model: lexome.Model) -> Iterator[None]:
        with stored_reader_options.configure_for_equilibrium(model, events, self.explicit_keywords) as min_count:
            _print_hapax_notice("Rare outcomes", min_count)
            yield

    def print_notes(self) -> None:
        """Report the input that the opened sources did not convert to events."""
        for events in self._opened_sources:
            for note in events.notes():
                print_notice(note)


def _print_hapax_notice(subject: str, inherited_min_count: int | None) -> None:
    if inherited_min_count is not None:
        print_notice(
            f"{subject} are read as HAPAX, because the model has min_count={inherited_min_count}. "
            "Specify --min-count 1 to keep them."
        )


@contextmanager
def open_reader(**option_values: Any) -> Iterator[EventReader]:
    """Provide a reader, and print its notes afterwards. The parameters are generated from `ReaderOptions`."""
    reader = EventReader({name: value for name, value in option_values.items() if value is not None})
    try:
        yield reader
    except InvalidLineError as error:
        if not getattr(error, "__notes__", None):
            error.add_note("Correct the line, or add --skip-bad.")
        raise
    except InvalidInputError:
        reader.print_notes()  # a note may state the cause, such as why a file had no events
        raise
    reader.print_notes()


def _create_parameter(option_name: str) -> inspect.Parameter:
    spec = OPTION_SPECS[option_name]
    option_field = OPTION_FIELDS[option_name]
    default_text = "" if option_field.default in (None, False) else f" Default: {option_field.default}."
    option = typer.Option(
        f"--{option_name.replace('_', '-')}",
        help=spec.help_text + default_text,
        show_default=False,
        rich_help_panel="Raw text" if spec.is_text_option else "Reading",
    )
    return create_optional_parameter(option_name, option_field.type, option)


set_parameters(open_reader, [_create_parameter(option_name) for option_name in OPTION_FIELDS])
