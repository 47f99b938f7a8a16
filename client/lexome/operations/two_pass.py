"""Two-pass learning, the paper's option 1: learn W alone, freeze it, and learn D from the same events.

During the first pass, the setting `second_pass_eta_d` stores D's rate, so that an interrupted run can be resumed.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lexome.io.event_packing import make_reiterable, pack_events
from lexome.operations.learning import learn_events
from lexome.operations.model_management import configure_model, get_model_info
from lexome.packing import EventLike
from lexome.transport.connection import Connection
from lexome.wire_format import PackedEventSource
from lexome_protos.errors import DeadlineExceededError, InvalidInputError, LexomeError
from lexome_protos.results import Info, Receipt
from lexome_protos.settings import Settings, from_message, to_message


class TwoPassPlan(NamedTuple):
    """The arguments of a two-pass run.

    Attributes:
        model_settings: The settings to create the model with, or that the existing model must have.
        eta_d: The `eta_d` argument of `Model.learn_in_two_passes`.
    """

    model_settings: dict[str, Any]
    eta_d: float | None


def plan_two_passes(info: Info | None, settings: Mapping[str, Any], resume: bool) -> TwoPassPlan | None:
    """Decide whether a request to learn with `settings` needs two passes.

    Args:
        info: The model's current state, or None if it does not exist yet.
        settings: The settings that the user specified.
        resume: Whether the run continues an interrupted one. A run that was interrupted in its first pass resumes
            without `option` in `settings`.

    Returns:
        The plan, or None if the events are to be learned in one pass.

    Raises:
        InvalidInputError: `settings` specify option 1 without `resume`, and the model has already learned W alone.
    """
    eta_d = settings.get("eta_d")
    is_in_first_pass = info is not None and info.settings.second_pass_eta_d > 0
    resumes_first_pass = resume and is_in_first_pass and "option" not in settings and eta_d != 0
    if settings.get("option") != 1 and not resumes_first_pass:
        return None
    if info is not None and info.events_seen:
        if info.settings.option == 1 or info.settings.eta_d:
            return None
        if not resume:
            raise InvalidInputError(
                f"model {info.name!r} has learned {info.events_seen:,} events with W alone. Add --resume to finish "
                "that pass and run the second, or run `lexome configure --option 1 --eta-d RATE` to freeze W as it "
                "is, or delete the model"
            )
    model_settings = {name: value for name, value in settings.items() if name not in ("option", "eta_d")}
    if info is None and eta_d:
        model_settings["eta_d"] = eta_d  # stored from the start, for a resumed run that omits it
    return TwoPassPlan(model_settings, eta_d)


def learn_in_two_passes(
    connection: Connection,
    model_name: str,
    events: Iterable[EventLike],
    *,
    eta_d: float | None,
    resume: bool,
    progress: bool | None,
) -> Receipt:
    """Run or resume both passes, and return the receipt of the second. See `Model.learn_in_two_passes`."""
    pack_events(events)  # validates the argument's type before the model is changed
    events = make_reiterable(events)
    initial_info = get_model_info(connection, model_name)
    second_pass_eta_d = _choose_second_pass_rate(initial_info.settings, eta_d)
    if initial_info.settings.option == 1:
        if not resume or second_pass_eta_d != initial_info.settings.eta_d:
            raise InvalidInputError(
                f"model {model_name!r} has a frozen W already, and eta_d={initial_info.settings.eta_d}; "
                "use `learn` to continue learning D"
            )
        return learn_events(connection, model_name, events, resume=True, progress=progress)
    if isinstance(events, PackedEventSource) and not resume:
        # Parse the files first: repairing an invalid line changes their fingerprint, which prevents a resume.
        deque(events.iter_packed(), maxlen=0)
    configure_model(connection, model_name, {"eta_d": 0, "second_pass_eta_d": second_pass_eta_d})
    try:
        learn_events(connection, model_name, events, resume=resume, progress=progress)
        configure_model(connection, model_name, {"option": 1, "eta_d": second_pass_eta_d})
    except DeadlineExceededError:
        raise  # a rollback would wait for another timeout
    except LexomeError:
        with suppress(LexomeError):
            _roll_back_rates(connection, initial_info)
        raise
    return learn_events(connection, model_name, events, resume=False, progress=progress)


def _choose_second_pass_rate(settings: Settings, eta_d: float | None) -> float:
    """Return `eta_d` or its default. Raise InvalidInputError if it is invalid, or if the model is not of kind ndl."""
    settings.with_changes({"option": 1})
    if eta_d is None:
        eta_d = settings.second_pass_eta_d or settings.eta_d or Settings.eta_d
    if not Settings().with_changes(from_message(to_message({"eta_d": eta_d}))).eta_d:
        raise InvalidInputError(f"eta_d must be above 0, because the second pass learns only D, got {eta_d!r}")
    return eta_d


def _roll_back_rates(connection: Connection, initial_info: Info) -> None:
    """Restore D's rates from `initial_info`, unless the model has learned events since."""
    if get_model_info(connection, initial_info.name).events_seen == initial_info.events_seen:
        settings = initial_info.settings
        rates = {"eta_d": settings.eta_d, "second_pass_eta_d": settings.second_pass_eta_d}
        configure_model(connection, initial_info.name, rates)
