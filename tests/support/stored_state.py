"""Writes the fixtures of state that users keep across an upgrade, and queries them through public interfaces."""

import json
import pickle
import tarfile
from contextlib import suppress

import numpy as np
import pandas

import lexome
from lexome import river, sklearn
from public_interface import (
    EVENT_TABLE,
    MODEL_SETTINGS,
    SEQUENCE_EVENTS,
    run_command,
    start_server_process,
    train_models,
)

INPUT_FILES = {
    "events.tab": EVENT_TABLE,
    "bad-line.tab": EVENT_TABLE + "a_d\tC\tnot a count\nd\tA_C\t3\n",
    "book.txt": "The dogs bark at the cats. The cats purr, and the dogs sleep.\n",
}
# An invalid line interrupts these models' runs. The option is part of the resume fingerprint.
INTERRUPTED_MODELS = {"interrupted-ndl": {"eta": 0.1, "eta_d": 0.1}, "interrupted-srn": {"kind": "srn", "hidden": 3}}
READER_OPTIONS = {"encoding": "cp1252"}

FEATURES = pandas.DataFrame({"width": [1.0, 0.0, 0.5, 0.2], "height": [0.0, 1.0, 0.5, 0.9]})
CLASSES = ["wide", "tall", "square", "tall"]
INDICATORS = np.array([[1, 0], [0, 1], [1, 1], [0, 1]])


def write_input_files(directory):
    for name, text in INPUT_FILES.items():
        (directory / name).write_text(text)


def write_data_archive(archive_path, work_directory):
    """Archive the data directory of a killed server, so that opening it has to replay the logs."""
    write_input_files(work_directory)
    data_directory = work_directory / "data"
    with start_server_process(data_directory) as server:
        train_models(server.client, work_directory / "events.tab")
        for name in MODEL_SETTINGS:
            model = server.client.model(name)
            model.checkpoint("saved")
            model.learn([*SEQUENCE_EVENTS[1:], (["a", "new"], ["NEW"])])
        for name, settings in INTERRUPTED_MODELS.items():
            model = server.client.create(name, dtype="float64", **settings)
            with suppress(lexome.InvalidInputError):
                model.learn(lexome.read(work_directory / "bad-line.tab", **READER_OPTIONS))
        reader_flags = ["--unit", "window", "--window", "2", "--keep-case", "--min-count", "3", "--dtype", "float64"]
        run_command("learn", work_directory / "book.txt", *reader_flags, "-m", "reader", "--data", data_directory)
        server.process.kill()
        server.process.wait()
    with tarfile.open(archive_path, "w:gz") as archive:
        archive.add(data_directory / "models", "models", filter=_remove_owner)


def _remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def _get_scores(model, score_types=("activation", "prediction")):
    cues = {"a": 1, "c": 0.5}
    return {name: model.classify(cues, scores=name, rule=lexome.Top(100)).outcomes for name in score_types}


def query_model(client, name):
    """Return a model's scores as stored, after its named sequences continue, and after a restore."""
    model = client.model(name)
    results = {"events_seen": model.info().events_seen, "stored": _get_scores(model)}
    if model.info().solved_at is not None:
        results["solved"] = _get_scores(model, ["solved"])
        results["solved_from_counts"] = model.solve().events
    model.learn(SEQUENCE_EVENTS[1:])
    results["continued"] = _get_scores(model)
    model.restore("saved")
    model.learn(SEQUENCE_EVENTS[1:])
    results["restored"] = _get_scores(model)
    return results


def resume_model(client, name, input_directory):
    """Resume an interrupted run, and return the receipt's counts and the scores."""
    model = client.model(name)
    events = lexome.read(input_directory / "bad-line.tab", skip_bad=True, **READER_OPTIONS)
    receipt = model.learn(events, resume=True)
    return {
        "resumed": receipt.resumed,
        "learned": receipt.learned,
        "without_cues": receipt.without_cues,
        "events_seen": receipt.events_seen,
        "scores": _get_scores(model),
    }


def evaluate_with_stored_options(data_directory, input_directory):
    """Return metrics that depend on the reader options that the model "reader" stores."""
    output = run_command("evaluate", input_directory / "book.txt", "--json", "-m", "reader", "--data", data_directory)
    evaluation = json.loads(output)
    return {key: evaluation[key] for key in ("events", "out_of_vocabulary", "rms_error")}


def fit_estimators():
    """Return fitted scikit-learn and River estimators, by name."""
    estimators = {
        "sklearn": sklearn.LexomeClassifier().fit(FEATURES, CLASSES),
        "sklearn-multilabel": sklearn.LexomeClassifier(eta=0.1).fit(FEATURES, INDICATORS),
        "river": river.LexomeClassifier(),
        "river-multilabel": river.LexomeMultiLabelClassifier(),
    }
    for rule in lexome.Top(1), lexome.Gap(), lexome.ExpectedRank():
        estimators[f"river-multilabel-{type(rule).__name__}"] = river.LexomeMultiLabelClassifier(eta=0.1, rule=rule)
    for name, estimator in estimators.items():
        if name.startswith("river"):
            _update_estimator(name, estimator)
    return estimators


def _update_estimator(name, estimator):
    is_multilabel = "multilabel" in name
    if name.startswith("sklearn"):
        estimator.partial_fit(FEATURES, INDICATORS if is_multilabel else CLASSES)
        return
    for features, label in zip(FEATURES.to_dict("records"), CLASSES, strict=True):
        estimator.learn_one(features, {label: True, 7: False} if is_multilabel else label)


def _get_predictions(name, estimator):
    if name.startswith("sklearn"):
        return {
            "labels": repr(estimator.predict(FEATURES).tolist()),
            "scores": estimator.decision_function(FEATURES).ravel().tolist(),
        }
    features = {"width": 0.1, "height": 2.0}
    return {
        "labels": repr(estimator.predict_one(features)),
        "scores": {repr(label): score for label, score in estimator.score_one(features).items()},
    }


def query_pickle(path):
    """Return the predictions of a pickled estimator as loaded, and after further learning."""
    estimator = pickle.loads(path.read_bytes())
    results = {"loaded": _get_predictions(path.stem, estimator)}
    _update_estimator(path.stem, estimator)
    results["updated"] = _get_predictions(path.stem, estimator)
    return results


def compute_public_values(client):
    """Return, by name, the events and results that users may keep in a pickle."""
    events = [lexome.Event(["a", "b"], ["A"], sequence="first", reset=True), lexome.Event(["b"], ["B"])]
    model = client.create("pickled-values", eta=0.5, dtype="float64")
    return {
        "events": events,
        "receipt": model.learn(events),
        "settings": model.info().settings,
        "classification": model.classify(["a"]),
        "evaluation": model.evaluate(events),
        "explanation": model.explain(["a"]),
        "comparison": client.compare(events, ["ndl"]),
    }
