"""Groups of options that several commands share. Each group is declared once, as the parameters of a provider."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Annotated, Any

Command = Callable[..., Any]


def inject_options(**providers: Command) -> Callable[[Command], Command]:
    """Return a decorator that replaces parameters of a command with the options of their providers.

    Args:
        **providers: For each parameter to replace, a callable whose own parameters are typer options. Their names
            must be unique within the command. The providers are called in this order, and the command receives their
            results. A result that is a context manager is entered for the duration of the command.
    """

    def decorate_command(command: Command) -> Command:
        options_by_provider = {name: inspect.signature(provider).parameters for name, provider in providers.items()}

        @functools.wraps(command)
        def run_command(**arguments: Any) -> Any:
            with ExitStack() as stack:
                injected_arguments = {}
                for name, provider in providers.items():
                    result = provider(**{option: arguments.pop(option) for option in options_by_provider[name]})
                    if isinstance(result, AbstractContextManager):
                        result = stack.enter_context(result)
                    injected_arguments[name] = result
                return command(**arguments, **injected_arguments)

        command_parameters = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in command_parameters if parameter.name not in providers]
        for options in options_by_provider.values():
            parameters.extend(options.values())
        return set_parameters(run_command, parameters)

    return decorate_command


def set_parameters(function: Command, parameters: list[inspect.Parameter]) -> Command:
    """Set the signature that typer sees for `function`, which accepts `**keywords`, and return `function`."""
    keyword_parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(keyword_parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in keyword_parameters}
    return function


def create_optional_parameter(name: str, value_type: Any, option: Any) -> inspect.Parameter:
    """Return a parameter that is None unless the user specifies the typer `option`."""
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
