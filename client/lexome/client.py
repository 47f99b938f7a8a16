"""The entry points `open` and `connect`, and the client of a server."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import grpc
import platformdirs

from lexome import results
from lexome.comparing import Comparison
from lexome.model import Model
from lexome.operations import comparison, model_management
from lexome.operations.candidate_specs import CandidateSpecs
from lexome.operations.comparison import DEFAULT_KINDS, DEFAULT_POINT_COUNT
from lexome.operations.growth_curve import compute_growth_curve
from lexome.operations.model_management import FilePath
from lexome.packing import EventLike
from lexome.results import ModelList
from lexome.transport.connection import DEFAULT_RECONNECT_TIMEOUT_SECONDS, DEFAULT_TIMEOUT_SECONDS, Connection
from lexome.transport.embedded_server import EmbeddedConnection
from lexome_protos.addresses import is_local_target
from lexome_protos.byte_sizes import parse_byte_size
from lexome_protos.errors import DeadlineExceededError, InvalidInputError
from lexome_protos.results import Estimate
from lexome_protos.rules import DEFAULT_RULE, ThresholdRule
from lexome_protos.settings import from_message_with_defaults
from lexome_protos.v1 import lexome_pb2 as pb

if TYPE_CHECKING:
    import xarray

DEFAULT_ADDRESS = "127.0.0.1:50051"


def get_default_data_directory() -> Path:
    return platformdirs.user_data_path("lexome")


def connect(
    address: str = DEFAULT_ADDRESS,
    token: str | None = None,
    *,
    tls: bool | FilePath = False,
    insecure: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
    patience: float = DEFAULT_RECONNECT_TIMEOUT_SECONDS,
) -> "Client":
    """Create a client of a running server.

    Args:
        address: "HOST:PORT" or "unix:PATH".
        token: The server's access token, if it has one.
        tls: True for TLS with the default certificate authorities, or the path of a PEM file of those to trust.
        insecure: Whether to allow sending `token` to another machine without `tls`.
        timeout: Seconds after which a call without progress raises `DeadlineExceededError`, or None for no limit.
        patience: Seconds for which a call retries after losing the connection to a server that has responded before.

    Returns:
        The client. It connects on its first call.

    Raises:
        InvalidInputError: `token` is empty or would be sent unencrypted, the file `tls` cannot be read, or `timeout`
            is not a positive number.
    """
    if token == "":
        raise InvalidInputError("token is empty; for a server without a token, pass None")
    if token is not None and not (tls or insecure or is_local_target(address)):
        raise InvalidInputError(
            f"the token would be sent to {address} unencrypted; use tls=True (--tls), "
            "or allow that on a trusted network with insecure=True (--insecure)"
        )
    try:
        root_certificates = None if isinstance(tls, bool) else Path(tls).expanduser().read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read {tls}: {error.strerror}") from None
    connection = Connection(reconnect_timeout=patience, timeout=timeout)
    connection.open_channel(address, token, grpc.ssl_channel_credentials(root_certificates) if tls else None)
    return Client(connection)


def open(
    folder: FilePath | None = None,
    *,
    memory: int | str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
    patience: float = DEFAULT_RECONNECT_TIMEOUT_SECONDS,
) -> "Client":
    """Connect to the server of a data directory, and start an embedded server if there is none.

    An embedded server is a separate process. It saves its models and stops when its last client closes or exits.

    Args:
        folder: The data directory, which is created if necessary. The default is `lexome` in the platform's user data
            directory.
        memory: The memory budget of a newly started server, in bytes or as text such as "2GB".
        timeout: As for `connect`. It also applies to starting and stopping the server.
        patience: As for `connect`.

    Returns:
        The connected client.

    Raises:
        InvalidInputError: `memory` or `timeout` is invalid.
        UnavailableError: The directory cannot be used, or the server failed to start.
        DeadlineExceededError: The server's start made no progress for `timeout` seconds.
    """
    memory_bytes = None if memory is None else parse_byte_size(memory, "memory")
    data_directory = get_default_data_directory() if folder is None else Path(folder)
    return Client(EmbeddedConnection(data_directory, memory_bytes, reconnect_timeout=patience, timeout=timeout))


class Client:
    """A client of one server, created by `open` or `connect`.

    Threads may share a client. It is a context manager that calls `close` on exit.

    In addition to the errors that a method lists, any call to the server can raise `UnavailableError`,
    `DeadlineExceededError`, `UnauthenticatedError` or `ExhaustedError`. With a read-only token, a call that changes
    the server's state raises `PermissionDeniedError`.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def create(self, name: str, **settings: Any) -> Model:
        """Create an empty model.

        Args:
            name: The name of the model.
            **settings: The fields of `Settings` that the model's `kind` supports. `alpha` may also map cues to rates,
                and the default of a `defaultdict` then applies to all other cues.

        Returns:
            The new model.

        Raises:
            InvalidInputError: The name or a setting is invalid.
            AlreadyExistsError: A model with this name exists.

        Examples:
            >>> client.create("network", kind="backprop", hidden=[20, 10]).info().settings.hidden
            (20, 10)
        """
        model = Model(self._connection, name)
        model_management.create_model(self._connection, name, settings)
        return model

    def model(self, name: str) -> Model:
        """Look up an existing model. This does not load it, so a damaged model can be looked up and restored.

        Args:
            name: The name of the model.

        Returns:
            The model.

        Raises:
            InvalidInputError: The name is invalid.
            NotFoundError: There is no model with this name.
        """
        model = Model(self._connection, name)
        self._connection.call_with_retry(lambda stub: stub.FindModel(pb.ModelRequest(model=name)))
        return model

    def import_model(
        self, name: str, path: "FilePath | xarray.DataArray", *, encoding: str = "utf-8", **settings: Any
    ) -> Model:
        """Create a model from a checkpoint or a weight matrix on the client's machine.

        Args:
            name: The name of the new model.
            path: A checkpoint file, pyndl's weights as a netCDF file or an array with the dimensions "outcomes" and
                "cues", or the weights of R's ndl as a CSV file.
            encoding: The text encoding of a CSV file.
            **settings: Settings to change, as for `create`.

        Returns:
            The new model.

        Raises:
            InvalidInputError: The name, a setting or the file is invalid, or the file cannot be read.
            NotFoundError: The file does not exist.
            AlreadyExistsError: A model with this name exists.

        Examples:
            >>> client.import_model("lesioned", model.weights().drop_sel(cues="barks")).info().cue_count
            2
        """
        model = Model(self._connection, name)
        model_management.import_model(self._connection, name, path, encoding=encoding, settings=settings)
        return model

    def models(self) -> ModelList:
        """List the server's models, without loading them.

        Returns:
            A list of names, whose attribute `statuses` maps each name to a `ModelStatus`.
        """
        response = self._connection.call_with_retry(lambda stub: stub.ListModels(pb.ListModelsRequest()))
        return results.build_model_list(response)

    def delete(self, name: str) -> None:
        """Delete a model and all its checkpoints. The call is not retried after a lost connection.

        Args:
            name: The name of the model.

        Raises:
            InvalidInputError: The name is invalid.
            NotFoundError: There is no model with this name.
        """
        Model(self._connection, name).delete()

    def estimate(self, events: Iterable[EventLike], *, progress: bool | None = None, **settings: Any) -> Estimate:
        """Estimate the resources that a new ndl model would need to learn events on this server.

        The client counts the labels, and does not upload the events.

        Args:
            events: The events, as for `Model.learn`.
            progress: Whether to show a progress bar. By default, it is shown in terminals and notebooks.
            **settings: The settings of the model, as for `create`.

        Returns:
            The estimated memory, disk space and time, and the server's available memory and disk space.

        Raises:
            InvalidInputError: An event or a setting is invalid, or the model is not ndl with the Widrow-Hoff rule.
        """
        settings_message = model_management.build_settings_message(settings)
        points = compute_growth_curve(events, from_message_with_defaults(settings_message), progress)
        request = pb.EstimateRequest(settings=settings_message, points=points)
        return results.from_message(Estimate, self._connection.call_with_retry(lambda stub: stub.EstimateCost(request)))

    def compare(
        self,
        events: Iterable[EventLike],
        kinds: CandidateSpecs = DEFAULT_KINDS,
        *,
        rule: ThresholdRule = DEFAULT_RULE,
        points: int = DEFAULT_POINT_COUNT,
        progress: bool | None = None,
        **settings: Any,
    ) -> Comparison:
        """Train several temporary models on the same events, and test each event just before it is learned.

        A candidate that rejects an event or runs out of memory stops there, and the table reports its `failure`.

        Args:
            events: The events, as for `Model.learn`. They are read once, into a temporary file.
            kinds: The candidates: strings such as "backprop hidden=20,10 eta=0.1", or a mapping from names to settings.
            rule: The threshold rule that selects the accepted outcomes.
            points: The number of points in each learning curve, from 1 to 100,000.
            progress: Whether to show a progress bar. By default, it is shown in terminals and notebooks.
            **settings: Settings for all candidates. A candidate's own settings take precedence.

        Returns:
            A summary table and the learning curves.

        Raises:
            InvalidInputError: A candidate, an argument or the form of an event is invalid, or there are no events.

        Examples:
            >>> client.compare(events, ["ndl", "delta eta=0.3"]).table["kind"].tolist()
            ['ndl', 'delta eta=0.3']
        """
        return comparison.compare_candidates(
            self._connection,
            events,
            kinds,
            shared_settings=settings,
            rule=rule,
            point_count=points,
            progress=progress,
            management_connection=self._connection,
        )

    def healthy(self) -> bool:
        """Check the server's health, waiting for at most 10 seconds.

        Returns:
            Whether the server has finished recovering its models and is not stopping.

        Raises:
            UnavailableError: The server is unreachable. The check is not retried.
            DeadlineExceededError: The server did not respond in time.
        """
        return self._connection.check_health()

    def close(self) -> None:
        """Close the connection. The last client of an embedded server waits until it has saved its models and stopped.

        Calls in progress and later calls raise `UnavailableError`. Closing a closed client has no effect.

        Raises:
            DeadlineExceededError: The embedded server made no progress in stopping. The client is closed regardless.
        """
        if not self._connection.is_closed:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(DeadlineExceededError) if error_type else nullcontext():  # do not replace the block's error
            self.close()
