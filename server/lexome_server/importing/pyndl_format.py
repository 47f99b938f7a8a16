"""Importing a weight matrix that pyndl or xarray saved as netCDF-4.

pyndl stores its learning parameters as text attributes, with one "|"-separated value for each training run.
"""

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np
import regex
from numpy.typing import NDArray

from lexome_protos.model_kinds import BIAS_LABEL
from lexome_protos.settings import Settings
from lexome_server.importing.import_source import ImportSource, LabelSelection
from lexome_server.importing.validation import check_value_range
from lexome_server.learners.spec import WEIGHT_MATRIX, Capability
from lexome_server.model.learner_registry import get_learner_spec, has_capability
from lexome_server.storage.checkpoint_contents import CheckpointContents, CheckpointMetadata

_AXES_BY_DIMENSION_NAME = {
    "cues": "cues",
    "outcomes": "outcomes",
    "cue_vector_dimensions": "cues",
    "outcome_vector_dimensions": "outcomes",
}

_ASSUMED_MAX_OUTCOMES_PER_EVENT = 64  # the file has no event statistics
_NUMBER_PATTERN = regex.compile(r"(?<![\w.])\d+\.?\d*(?:e[-+]?\d+)?")  # also matches inside np.float64(0.1)


def read_pyndl_weights(datasets: dict[str, h5py.Dataset], setting_changes: dict[str, Any]) -> ImportSource:
    """Return the model whose W is the only matrix among `datasets`. `setting_changes` override the file's parameters.

    Raises:
        ValueError: There is no such matrix, or a model with these settings cannot be created from W alone.
        InvalidInputError: The settings are invalid.
    """
    weights = _find_weight_dataset(datasets)
    labels_by_axis = _read_labels_by_axis(weights, datasets)
    if weights.dtype.kind not in "fiu" or {"scale_factor", "add_offset"} & weights.attrs.keys():
        raise ValueError("its weights must be numbers without scale_factor or add_offset")
    is_transposed = next(iter(labels_by_axis)) == "cues"
    cues = labels_by_axis["cues"]
    outcomes = labels_by_axis["outcomes"]
    settings = _build_settings(weights, len(outcomes), setting_changes)

    # pyndl represents an event without outcomes, or without cues, by the label "".
    outcome_indices = _find_nonempty_labels(outcomes)
    cue_indices = _find_nonempty_labels(cues)
    arrays = {}
    if BIAS_LABEL in cues and has_capability(settings, Capability.BIASES):
        bias_index = cues.index(BIAS_LABEL)
        biases = weights[bias_index] if is_transposed else weights[:, bias_index]
        check_value_range(WEIGHT_MATRIX.name, biases)
        arrays["biases"] = biases[outcome_indices].astype(settings.dtype)
        cue_indices = cue_indices[cue_indices != bias_index]

    metadata = CheckpointMetadata(
        settings,
        events_seen=sum(int(text) for text in _read_run_values(weights.attrs, "number_events") if text.isdecimal()),
        largest_outcome_set=min(_ASSUMED_MAX_OUTCOMES_PER_EVENT, len(outcome_indices)),
        largest_target=settings.lambda_,
    )
    contents = CheckpointContents(
        metadata,
        cues=[cues[index] for index in cue_indices],
        outcomes=[outcomes[index] for index in outcome_indices],
        cue_frequencies=np.ones(len(cue_indices), np.int64),
        matrices=[WEIGHT_MATRIX.name],
        arrays=arrays,
    )
    return ImportSource(
        contents, {WEIGHT_MATRIX.name: weights}, is_transposed, LabelSelection(outcome_indices, cue_indices)
    )


def _find_weight_dataset(datasets: dict[str, h5py.Dataset]) -> h5py.Dataset:
    matrices = [dataset for dataset in datasets.values() if dataset.ndim == 2]
    if len(matrices) != 1:
        raise ValueError("it is neither a checkpoint nor one matrix with the dimensions outcomes and cues")
    return matrices[0]


def _read_labels_by_axis(weights: h5py.Dataset, datasets: dict[str, h5py.Dataset]) -> dict[str | None, list[str]]:
    """Return the labels under the keys "cues" and "outcomes", in the order of the axes of `weights`."""
    dimension_names = [scales[0].name.lstrip("/") if len(scales) else "" for scales in weights.dims]
    labels = {
        _AXES_BY_DIMENSION_NAME.get(name): _read_labels(datasets[name]) for name in dimension_names if name in datasets
    }
    if labels.keys() != {"cues", "outcomes"} or weights.shape != tuple(map(len, labels.values())):
        raise ValueError("its matrix must have the dimensions outcomes and cues")
    return labels


def _read_labels(scale: h5py.Dataset) -> list[str]:
    if b"not a netCDF variable" in bytes(scale.attrs.get("NAME", b"")):  # a dimension without coordinates
        raise ValueError(f"its {scale.name.lstrip('/')} have no labels")
    values = scale[:] if scale.dtype.kind in "iu" else scale.asstr("utf-8")[:]
    return [str(value) for value in values.tolist()]


def _find_nonempty_labels(labels: list[str]) -> NDArray[np.intp]:
    return np.flatnonzero([bool(label) for label in labels])


def _build_settings(weights: h5py.Dataset, outcome_count: int, setting_changes: dict[str, Any]) -> Settings:
    default_settings = Settings(dtype="float32" if weights.dtype == np.float32 else "float64")
    # The file provides defaults that depend on the kind, so the kind is needed before the settings are complete.
    kind_settings = Settings().with_changes({"kind": setting_changes.get("kind", default_settings.kind)}, creating=True)
    spec = get_learner_spec(kind_settings)
    file_values = {}
    if spec.has_capability(kind_settings, Capability.PYNDL_PARAMETERS):
        file_values = _read_learning_parameters(weights.attrs, setting_changes)
    if spec.outcome_count_setting:
        file_values[spec.outcome_count_setting] = outcome_count
    settings = default_settings.with_changes(file_values | setting_changes, creating=True)
    if not has_capability(settings, Capability.SINGLE_LAYER):
        raise ValueError(f"a {settings.kind} model has more than one matrix; import a checkpoint")
    if settings.keep_counts:
        raise ValueError("keep_counts requires all events, which a weight file does not contain")
    return settings


def _read_learning_parameters(attributes: Mapping[str, Any], setting_changes: dict[str, Any]) -> dict[str, Any]:
    """Return the last run's parameters as settings, except those that would conflict with `setting_changes`."""
    texts = {name: _read_run_values(attributes, name)[-1] for name in ("alpha", "betas", "lambda")} | {"eta": ""}
    if _read_run_values(attributes, "function")[-1].startswith("pyndl.wh."):
        # These functions store the learning rate either as both betas, or under the name "lambda".
        texts |= {"alpha": "1"} if texts["betas"] else {"eta": texts["lambda"], "alpha": "", "lambda": ""}
    numbers = {name: tuple(map(float, _NUMBER_PATTERN.findall(text))) for name, text in texts.items()}
    parameters: dict[str, Any] = {}
    # Some pyndl functions store any alpha as "varying", and the betas are meaningless without it.
    if "eta" not in setting_changes and (texts["alpha"] != "varying" or "alpha" in setting_changes):
        if "alpha" not in setting_changes:
            parameters |= {name: numbers[name][0] for name in ("eta", "alpha") if numbers[name]}
        if len(numbers["betas"]) == 2:
            parameters["betas"] = numbers["betas"]
    if numbers["lambda"]:
        parameters["lambda_"] = numbers["lambda"][0]
    return parameters


def _read_run_values(attributes: Mapping[str, Any], name: str) -> list[str]:
    """Return the attribute's text for each training run, or [""] if it is missing."""
    value = attributes.get(name, "")
    text = value.decode() if isinstance(value, bytes) else str(value)
    return [run_value.strip() for run_value in text.split("|")]
