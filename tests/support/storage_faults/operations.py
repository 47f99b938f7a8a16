"""The operations that write, each with its initial files and the state that it must produce."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from storage_faults.durability import SimulatedFileSystem, write_image
from storage_faults.session import Session
from storage_faults.snapshots import DAMAGED, EVENTS, EXPORT_KEY, SETTINGS, Snapshot, observe_models

CHECKPOINTED = Snapshot().add_events(3)
EXPORTED = CHECKPOINTED.add_events(3)
LATEST = EXPORTED.add_events(3)
INITIAL_STATE = {"main": LATEST, "main/best": CHECKPOINTED, EXPORT_KEY: EXPORTED}

_EMPTY_IMAGE = {"exports": None}


@dataclass(frozen=True)
class Operation:
    run: Callable  # takes a Session; a recovery returns the state that it observed
    changes: dict = field(default_factory=dict)  # to `initial_state`; None removes a key
    initial_image: str = "killed"  # a key of `build_initial_images`
    initial_state: dict = field(default_factory=INITIAL_STATE.copy)
    prepare: Callable = lambda session: session.get_model().info()  # runs before any fault
    partial_changes: tuple = ()  # other `changes` that an unacknowledged call may have made
    preserved: Snapshot | None = None  # a state that the operation replaces, and that must stay restorable
    damaged_pattern: str = ""  # the files that `prepare` damages, and recovery may therefore rename
    disk_budget: int | None = None
    is_client_call: bool = True  # False for a start or stop of the server, which may raise OSError

    def apply_changes(self, changes):
        return {key: value for key, value in (self.initial_state | changes).items() if value is not None}


def build_initial_images(shim):
    """Return images without a data directory, of a server killed with unsaved events, and of one that stopped."""
    write_image(_EMPTY_IMAGE, shim.root)
    shim.clear_trace()
    with Session(shim.root) as session:
        model = session.get_client().create("main", **SETTINGS)
        model.learn(Snapshot().get_next_events(3))
        model.checkpoint("best")
        model.learn(CHECKPOINTED.get_next_events(3))
        model.export(session.export_path)
        model.learn(EXPORTED.get_next_events(3))
        traces = {"empty": [], "killed": shim.read_trace()}
    traces["stopped"] = shim.read_trace()
    shutil.copyfile(session.export_path, session.import_path)
    return {name: SimulatedFileSystem(_EMPTY_IMAGE, trace).build_image(lambda: True) for name, trace in traces.items()}


def _add_request_id(call):
    def run_call(session):
        with session.fix_request_id():
            call(session)

    return run_call


def _recover_models(session):
    return observe_models(session.get_client(), should_restore=False)


def _overwrite_header(path):
    path.chmod(0o600)
    with path.open("r+b", buffering=0) as file:
        file.write(b"\xff" * 64)
        os.fsync(file.fileno())


def _damage_latest_checkpoint(session):
    paths = session.data_directory.glob("models/main/history-*/[0-9]*.h5")
    _overwrite_header(max(paths, key=lambda path: int(path.stem)))


def _damage_loaded_checkpoint(session):
    session.get_model().info()
    _damage_latest_checkpoint(session)


def _damage_log(session):
    for pattern in "log.db", "log.db-wal":
        for path in session.data_directory.glob(f"models/main/history-*/{pattern}"):
            _overwrite_header(path)


def _start_with_damaged_log(session):
    _damage_log(session)
    session.get_client()


def _define_learn(convert_events):
    return Operation(
        _add_request_id(lambda session: session.get_model().learn(convert_events(LATEST.get_next_events(4)))),
        {"main": LATEST.add_events(4)},
        partial_changes=tuple({"main": LATEST.add_events(count)} for count in range(1, 4)),
    )


def _bind_restore(discard):
    return _add_request_id(lambda session: session.get_model().restore("best", discard=discard))


_create_model = _add_request_id(lambda session: session.get_client().create("new", **SETTINGS))
_CHECKPOINT = Operation(lambda session: session.get_model().checkpoint("new"), {"main/new": LATEST})
_EXPORT = Operation(lambda session: session.get_model().export(session.export_path), {EXPORT_KEY: LATEST})
_RECOVER = Operation(_recover_models, prepare=lambda session: None, is_client_call=False)

OPERATIONS = {
    "create": Operation(_create_model, {"new": Snapshot()}, "empty", {}, prepare=Session.get_client),
    "learn": _define_learn(list),
    "learn_stream": replace(_define_learn(iter), initial_image="stopped"),
    "configure": Operation(
        _add_request_id(lambda session: session.get_model().configure(eta=0.05)), {"main": replace(LATEST, eta=0.05)}
    ),
    "solve": Operation(
        lambda session: session.get_model().solve(EVENTS[: LATEST.event_count]),
        {"main": replace(LATEST, solved_at=LATEST.event_count)},
        "stopped",
    ),
    "checkpoint": replace(_CHECKPOINT, initial_image="stopped"),
    "replace_checkpoint": Operation(
        lambda session: session.get_model().checkpoint("best"), {"main/best": LATEST}, "stopped", preserved=CHECKPOINTED
    ),
    # Every save trims. Over the disk budget, it deletes the fallback checkpoint and all of the log too.
    "trim": replace(_CHECKPOINT, disk_budget=1),
    "restore": Operation(_bind_restore(discard=False), {"main": CHECKPOINTED}, preserved=LATEST),
    "restore_damaged_model": Operation(
        _bind_restore(discard=True),
        {"main": CHECKPOINTED},
        initial_state=INITIAL_STATE | {"main": DAMAGED},
        prepare=_start_with_damaged_log,
        damaged_pattern="history-*",
    ),
    "fork": Operation(_add_request_id(lambda session: session.get_model().fork("new")), {"new": LATEST}, "stopped"),
    "import": Operation(
        _add_request_id(lambda session: session.get_client().import_model("new", session.import_path)),
        {"new": EXPORTED},
        "empty",
        {},
        prepare=Session.get_client,
    ),
    "export": replace(_EXPORT, initial_image="stopped"),
    "export_damaged_checkpoint": replace(
        _EXPORT, initial_image="stopped", prepare=_damage_loaded_checkpoint, damaged_pattern="3.h5"
    ),
    "delete_model": Operation(lambda session: session.get_model().delete(), {"main": None, "main/best": None}),
    "delete_checkpoint": Operation(lambda session: session.get_model().delete_checkpoint("best"), {"main/best": None}),
    "shutdown": Operation(Session.stop_server, is_client_call=False),
    "recover": _RECOVER,
    "recover_damaged_checkpoint": replace(_RECOVER, prepare=_damage_latest_checkpoint, damaged_pattern="2.h5"),
    "recover_damaged_log": replace(_RECOVER, initial_image="stopped", prepare=_damage_log, damaged_pattern="log.*"),
}
