"""Describes the public interface of the installed version as lines of text, for comparison with tests/golden.

Each line states one name or value, so an addition adds lines, and only a removal or a change loses one. This module
uses public interfaces and files only, so that it runs against any release.
"""

import dataclasses
import importlib
import inspect
import io
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path

import h5py
import typer
import xxhash
from prometheus_client.parser import text_string_to_metric_families

import lexome
from lexome.cli import app
from lexome_protos.v1 import lexome_pb2

MODEL_SETTINGS = {
    "ndl": {"eta": 0.1, "eta_d": 0.1, "keep_counts": True},
    "kalman": {"eta": 0.1, "eta_d": 1, "d_rule": "kalman"},
    "delta": {"kind": "delta", "momentum": 0.5, "decay": 0.01},
    "backprop": {"kind": "backprop", "hidden": [3, 2], "momentum": 0.5},
    "srn": {"kind": "srn", "hidden": 3},
    "hebb": {"kind": "hebb"},
    "auto-hebb": {"kind": "hebb", "auto": True},
    "competitive": {"kind": "competitive", "clusters": 2},
}
# 7 events, of which 2 have no cues.
EVENT_TABLE = "cues\toutcomes\tfrequency\na_b\tA\t2\nb_c\tB\t1\n\tA\t2\nc_d\tB_C\t2\n"
SEQUENCE_EVENTS = [
    lexome.Event(["a"], ["A"], sequence="first", reset=True),
    lexome.Event(["c"], ["C"], sequence="second"),
    lexome.Event({"b": 0.5}, ["B"], sequence="first"),
]

_CLIENT_METHODS = "close compare create delete estimate healthy import_model model models"
_MODEL_METHODS = """checkpoint checkpoints classify classify_many classify_sequence configure decision delete
    delete_checkpoint evaluate evaluate_words expected_ranks explain export fork hidden info learn learn_in_two_passes
    measures prune restore solve space watch weights"""
_SPACE_METHODS = "correlations neighbours similarity vectors"
_RIVER_METHODS = "__init__ learn_one predict_one predict_proba_one score_one"
# Maps a module, or "module:class", to its documented callables.
_DOCUMENTED_CALLABLES = {
    "lexome": "open connect read read_table with_vectors write Event Cutoff Top Gap ExpectedRank",
    "lexome:Client": _CLIENT_METHODS,
    "lexome:Model": _MODEL_METHODS,
    "lexome:Space": _SPACE_METHODS,
    "lexome:Evaluation": "metrics to_pandas",
    "lexome:Evaluations": "to_pandas",
    "lexome:Pruned": "to_scipy",
    "lexome.aio": "open connect",
    "lexome.aio:Client": _CLIENT_METHODS,
    "lexome.aio:Model": _MODEL_METHODS,
    "lexome.aio:Space": _SPACE_METHODS,
    "lexome.plots": "comparison curves intruders ranks similarity",
    "lexome.datasets": "working_example",
    "lexome.sklearn:LexomeClassifier": "__init__ decision_function fit partial_fit predict",
    "lexome.river:LexomeClassifier": _RIVER_METHODS,
    "lexome.river:LexomeMultiLabelClassifier": _RIVER_METHODS,
}
# EVENTS, WORDS, PAIRS and EXPORT stand for files. The commands run in this order.
_JSON_COMMANDS = """
    estimate EVENTS
    create -m cli --eta 0.1 --eta-d 0.1
    learn EVENTS -m cli
    configure --eta 0.05 -m cli
    info -m cli
    models
    solve EVENTS -m cli
    classify --cue a -m cli
    explain --cue a -m cli
    expected-ranks 2 -m cli
    evaluate EVENTS -m cli
    evaluate EVENTS --per-event --named-intruders 1 -m cli
    evaluate EVENTS --scores activation --scores solved -m cli
    measures WORDS -m cli
    watch EVENTS --outcome A --cue a --every 5 -m cli
    prune EVENTS --keep 2 -m cli
    compare EVENTS --kind ndl --kind delta
    compare EVENTS --kind ndl --curves
    similarity EVENTS --pairs PAIRS -m cli
    neighbours EVENTS --outcome A -k 1 -m cli
    correlations EVENTS --outcome A --outcome B -m cli
    vectors EVENTS --dimensions 2 -m cli
    weights -m cli
    decision -m cli
    hidden EVENTS -m backprop
    checkpoint saved -m cli
    checkpoints -m cli
    restore saved -m cli
    fork forked -m cli
    import EXPORT -m imported
"""


def describe_python_api():
    """Yield the exported names, the signatures, the attributes of results and the base classes of errors."""
    for name in lexome.__all__:
        exported = getattr(lexome, name)
        yield f"lexome.{name}"
        if dataclasses.is_dataclass(exported):
            yield from (f"lexome.{name} attribute {field.name}" for field in dataclasses.fields(exported))
        elif inspect.isclass(exported) and issubclass(exported, Exception):
            yield from (f"lexome.{name} extends {base.__name__}" for base in exported.__mro__[1:-2])
    for owner_path, callable_names in _DOCUMENTED_CALLABLES.items():
        module_name, _, class_name = owner_path.partition(":")
        owner = importlib.import_module(module_name)
        if class_name:
            owner = getattr(owner, class_name)
        for name in callable_names.split():
            yield from _describe_signature(f"{owner_path}.{name}", getattr(owner, name))


def _describe_signature(path, function):
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    required_names = []
    for index, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{path} accepts {parameter.kind.description} arguments"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{path} position {index} is {parameter.name}"
        if parameter.default is parameter.empty:
            required_names.append(parameter.name)
        else:
            yield f"{path} default {parameter.name}={parameter.default!r}"
    yield f"{path} requires {required_names}"


@cache
def _get_root_command():
    return typer.main.get_command(app)


def describe_commands(command=None, path="lexome"):
    """Yield the arguments, flags, defaults and environment variables of `command` and its subcommands."""
    command = command or _get_root_command()
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    for index, argument in enumerate(arguments):
        yield f"{path} argument {index} nargs={argument.nargs} required={argument.required}"
    yield f"{path} requires {sorted(max(option.opts, key=len) for option in options if option.required)}"
    for option in options:
        arity = "flag" if option.is_flag else f"nargs={option.nargs} multiple={option.multiple}"
        for flag in option.opts + option.secondary_opts:
            yield f"{path} {flag} {arity} default={option.default!r}"
        if option.envvar:
            yield f"{path} {option.opts[0]} variable {option.envvar}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_commands(subcommand, f"{path} {name}")


def describe_protocol():
    """Yield the methods, fields and enum values of lexome.proto."""
    descriptor = lexome_pb2.DESCRIPTOR
    for service in descriptor.services_by_name.values():
        for method in service.methods:
            request = "stream " * method.client_streaming + method.input_type.name
            response = "stream " * method.server_streaming + method.output_type.name
            yield f"rpc {method.full_name}({request}) returns ({response})"
    yield from _describe_types(descriptor.message_types_by_name.values(), descriptor.enum_types_by_name.values())


def _describe_types(messages, enums):
    for enum in enums:
        yield from (f"enum {enum.full_name}.{value.name} = {value.number}" for value in enum.values)
    for message in messages:
        yield f"message {message.full_name}"
        for field in message.fields:
            named_type = field.message_type or field.enum_type
            type_name = named_type.name if named_type else field.type
            oneof_name = field.containing_oneof and field.containing_oneof.name
            yield (
                f"field {field.full_name} = {field.number} "
                f"type={type_name} repeated={field.is_repeated} oneof={oneof_name}"
            )
        yield from _describe_types(message.nested_types, message.enum_types)


def run_command(*arguments):
    """Run the command line in this process, and return its standard output."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with redirect_stdout(output):
        _get_root_command().main(list(map(str, arguments)), "lexome", standalone_mode=False)
    return output.buffer.getvalue().decode()


@dataclasses.dataclass
class ServerProcess:
    process: subprocess.Popen
    client: lexome.Client
    data_directory: Path
    metrics_address: str


@contextmanager
def start_server_process(data_directory):
    """Run `lexome serve` without periodic checkpoints, and yield a `ServerProcess` once it is serving."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        metrics_address = f"127.0.0.1:{listener.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LEXOME_")}
    command = [sys.executable, "-m", "lexome", "serve", "--data", data_directory, "--listen", "127.0.0.1:0"]
    command += ["--metrics", metrics_address, "--checkpoint-every", "100000"]
    with subprocess.Popen(command, env=environment) as process:
        try:
            while not _read_server_lock(data_directory):
                assert process.poll() is None, f"the server exited with status {process.returncode}"
                time.sleep(0.05)
            with lexome.open(data_directory) as client:
                yield ServerProcess(process, client, data_directory, metrics_address)
        finally:
            process.terminate()


def _read_server_lock(data_directory):
    with suppress(FileNotFoundError, json.JSONDecodeError):
        return json.loads((data_directory / ".lexome-server.lock").read_text())
    return None


def train_models(client, event_path):
    """Create the models of `MODEL_SETTINGS`, and write every type of log record."""
    for name, settings in MODEL_SETTINGS.items():
        model = client.create(name, dtype="float64", **settings)
        model.learn(lexome.read(event_path))
        model.configure(eta=0.05)
        model.learn(SEQUENCE_EVENTS)
    client.model("ndl").solve()


def describe_running_server(server, work_directory):
    """Train models on the empty `server`, and return the lines that describe its files and outputs, by topic."""
    event_path = work_directory / "events.tab"
    event_path.write_text(EVENT_TABLE)
    train_models(server.client, event_path)
    # Saving a checkpoint trims the log, so the log is read first.
    descriptions = {"log": list(_describe_logs(server.data_directory))}
    descriptions["checkpoint"] = list(_describe_checkpoints(server.client, work_directory, event_path))
    server.client.model("ndl").checkpoint("saved")
    descriptions["data_directory"] = list(_describe_data_directory(server.data_directory))
    descriptions["json_output"] = list(_describe_json_output(server.data_directory, work_directory, event_path))
    descriptions["metrics"] = list(_describe_metrics(server.metrics_address))
    return descriptions


def _iter_key_paths(value, prefix=""):
    """Yield the path of every key in a JSON value. `[]` stands for the items of a list."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            if key != "producers":  # its keys are random ids
                yield from _iter_key_paths(item, f"{prefix}.{key}")
    elif isinstance(value, list):
        yield f"{prefix}[]"
        for item in value:
            yield from _iter_key_paths(item, f"{prefix}[]")


def _describe_logs(data_directory):
    for name in MODEL_SETTINGS:
        [log_path] = data_directory.glob(f"models/{name}/history-*/log.db")
        with closing(sqlite3.connect(f"{log_path.as_uri()}?mode=ro", uri=True)) as database:
            for index, column, column_type, *_ in database.execute("PRAGMA table_info(entries)"):
                yield f"column {index} {column} {column_type}"
            for (header_json,) in database.execute("SELECT facts FROM entries"):
                header, array_layout = json.loads(header_json)
                yield from (f"{name} {header['kind']} key {path}" for path in _iter_key_paths(header))
                for index, (dtype, _) in enumerate(array_layout):
                    yield f"{name} {header['kind']} array {index} dtype kind {dtype[1]}"


def _describe_checkpoints(client, work_directory, event_path):
    for name in MODEL_SETTINGS:
        export_path = work_directory / f"{name}.h5"
        client.model(name).export(export_path)
        with h5py.File(export_path) as file:
            object_names = ["/"]
            file.visit(object_names.append)
            for object_name in object_names:
                yield from _describe_hdf5_object(f"{name} {object_name}", file[object_name])
            metadata = json.loads(file.attrs["lexome_facts"])
        yield from (f"{name} setting {key}={value!r}" for key, value in metadata["settings"].items())
        yield from (f"{name} {line}" for line in _describe_file_progress(metadata, event_path))


def _describe_hdf5_object(prefix, hdf5_object):
    if isinstance(hdf5_object, h5py.Dataset):
        yield f"{prefix} dataset {hdf5_object.dtype} {hdf5_object.shape}"
    else:
        yield f"{prefix} group"
    yield from (f"{prefix} attribute {name}" for name in hdf5_object.attrs)
    if "lexome_facts" in hdf5_object.attrs:
        metadata = json.loads(hdf5_object.attrs["lexome_facts"])
        yield from (f"{prefix} lexome_facts key {path}" for path in _iter_key_paths(metadata))


def _describe_file_progress(metadata, event_path):
    """Yield the items of the progress list of the producer that learned `event_path`, by index."""
    source_hash = xxhash.xxh3_128_hexdigest(os.fsencode(event_path.resolve()))
    [progress] = [progress for progress in metadata["producers"].values() if source_hash in progress]
    placeholders = {metadata["lineage"]: "the lineage", source_hash: "the hash of the path"}
    for index, value in enumerate(progress):
        # The request number depends on earlier calls, and the squared error on rounding.
        is_variable = index == 0 or isinstance(value, float)
        yield f"progress[{index}] is {type(value).__name__ if is_variable else placeholders.get(value, value)}"


def _describe_data_directory(data_directory):
    for path in data_directory.rglob("*"):
        relative_path = path.relative_to(data_directory)
        is_sqlite_sidecar = path.name.endswith(("-wal", "-shm"))
        if not is_sqlite_sidecar and (len(relative_path.parts) == 1 or relative_path.parts[1] == "ndl"):
            # Revisions depend on how the events were batched.
            yield re.sub(r"(?<=[/-])\d+", "REVISION", relative_path.as_posix())
    for key, value in _read_server_lock(data_directory).items():
        yield f".lexome-server.lock key {key} {type(value).__name__}"


def _describe_json_output(data_directory, work_directory, event_path):
    paths = {
        "EVENTS": event_path,
        "WORDS": work_directory / "words.csv",
        "PAIRS": work_directory / "pairs.csv",
        "EXPORT": work_directory / "ndl.h5",
    }
    paths["WORDS"].write_text("cues,outcome\na_b,A\n")
    paths["PAIRS"].write_text("outcome1,outcome2\nA,B\n")
    for command_line in _JSON_COMMANDS.strip().splitlines():
        words = command_line.split()
        output = run_command(*(paths.get(word, word) for word in words), "--json", "--data", data_directory)
        yield from (f"{' '.join(words)}: {path}" for path in _iter_key_paths(json.loads(output)))
    for line in run_command("events", event_path, "--json").splitlines():
        yield from (f"events EVENTS: {path}" for path in _iter_key_paths(json.loads(line)))


def _describe_metrics(metrics_address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{metrics_address}/metrics", timeout=60) as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    for family in families:
        if not family.name.startswith(("lexome_", "process_resident_")) or family.name.endswith("_created"):
            continue
        yield f"{family.name} {family.type}"
        for sample in family.samples:
            yield f"{sample.name} labels {sorted(sample.labels)}"
            for label, value in sample.labels.items():
                if label in ("kind", "le") or value in ("OK", "Learn"):
                    yield f"{sample.name} {label}={value}"
