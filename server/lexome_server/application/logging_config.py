"""The configuration of the server process's structured log."""

import sys
from contextlib import suppress

import structlog


class _BestEffortLogger(structlog.WriteLogger):
    """A logger that ignores write errors, so that a full disk or a closed pipe does not fail the logged operation."""

    def msg(self, message: str) -> None:
        with suppress(OSError):
            super().msg(message)

    debug = info = warning = error = critical = exception = msg


def configure_logging() -> None:
    """Log to standard error: as columns if it is a terminal, and otherwise as one JSON object on each line.

    Tracebacks omit local variables, which could contain a token.
    """
    renderer: structlog.typing.Processor
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    else:
        renderer = structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        logger_factory=lambda *_: _BestEffortLogger(sys.stderr),
    )
