"""Exporting, and importing untrusted files."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import grpc
import h5py
import numpy as np
import pytest
import xarray

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.storage import checkpoint_file, trailer_checksum
from lexome_server.storage.checkpoint_contents import CheckpointContents, CheckpointMetadata
from oracle import Oracle, assert_close, parse_events

pytestmark = pytest.mark.backend

EVENTS = parse_events("a b -> A", "b -> B")


@pytest.fixture
def export_path(create_model, tmp_path):
    model = create_model()
    model.learn(EVENTS)
    path = tmp_path / "model.h5"
    model.export(path)
    return path


@pytest.fixture
def import_model(client, request):
    return lambda path, **settings: client.import_model(f"import-{abs(hash(request.node.name))}", path, **settings)


def write_weights(path, values=((1.0, 3.0), (2.0, 4.0)), cues=("a", "b"), **encoding):
    array = xarray.DataArray(np.array(values), {"cues": list(cues), "outcomes": ["A", "B"]}, ("cues", "outcomes"), "w")
    array.to_netcdf(path, encoding={"w": encoding})
    return path


def test_an_imported_export_continues_learning(export_path, import_model):
    model = import_model(export_path)
    model.learn(EVENTS)
    Oracle(EVENTS).learn(EVENTS * 2).assert_matches(model)
    assert model.info().events_seen == 4


def test_weight_axes_are_identified_by_dimension_name(tmp_path, import_model):
    model = import_model(write_weights(tmp_path / "w.nc", zlib=True), eta=0.5)
    assert model.classify(["a"]).outcomes == {"B": 3, "A": 1}
    assert list(model.classify(["b"], rule=lexome.ExpectedRank()).outcomes) == ["B", "A"]
    model.learn(parse_events("a -> A"))
    assert_close(model.weights(), [[1, 2], [1.5, 4]])


def test_overflowing_scores_are_rejected(tmp_path, import_model):
    create_checkpoint_writer(matrices="WD", weight=1e17)(tmp_path / "w.h5")
    model = import_model(tmp_path / "w.h5")
    with pytest.raises(lexome.InvalidInputError, match="overflow float32"):
        model.classify({"a": 1e9})


def test_a_pyndl_file_is_imported_exactly(tmp_path, import_model):
    from pyndl import ndl

    pyndl_weights = ndl.dict_ndl(iter(parse_events("a b c -> A", "b ü -> B")), 0.1, (0.1, 0.1), make_data_array=True)
    pyndl_weights.to_netcdf(tmp_path / "w.nc")
    assert_close(
        import_model(tmp_path / "w.nc").weights(outcomes=pyndl_weights.outcomes, cues=pyndl_weights.cues),
        pyndl_weights,
        0,
    )


def create_dataset_replacer(create_dataset):
    def write_file(path):
        with h5py.File(path.with_name("external.h5"), "w") as external_file:
            external_file["w"] = np.ones((2, 2))
        with h5py.File(write_weights(path), "r+") as file:
            del file["w"]
            create_dataset(file, str(path.with_name("external.h5")))

    return write_file


def create_virtual_weights(file, external_path):
    layout = h5py.VirtualLayout((2, 2), float)
    layout[:] = h5py.VirtualSource(external_path, "w", (2, 2))
    file.create_virtual_dataset("w", layout)


def create_checkpoint_writer(frequencies=(1,), matrices=("W",), weight=1, **metadata_fields):
    def write_file(path):
        metadata = replace(CheckpointMetadata(lexome.Settings()), **metadata_fields)
        contents = CheckpointContents(metadata, ["a"], ["A"], np.array(frequencies), list(matrices))
        checkpoint_file.write_checkpoint(path, (contents, lambda *_: np.full((1, 1), weight, np.float32)))

    return write_file


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: path.write_text("cues,outcomes"), "neither HDF5"),
        (lambda path: write_weights(path, [[1, np.nan], [2, 4]]), "are not numbers"),
        (lambda path: write_weights(path, [[1, 3e38], [2, 4]]), "within ±1e"),
        (lambda path: write_weights(path, cues="aa"), "must be distinct"),
        (lambda path: write_weights(path, dtype="int16", scale_factor=0.5, _FillValue=-1), "without scale_factor"),
        (
            create_dataset_replacer(lambda file, external_path: file.update(w=h5py.ExternalLink(external_path, "w"))),
            "is a link",
        ),
        (
            create_dataset_replacer(
                lambda file, external_path: file.create_dataset("w", (2, 2), "f8", external=external_path)
            ),
            "another file",
        ),
        (create_dataset_replacer(create_virtual_weights), "another file"),
        (create_dataset_replacer(lambda file, _: file.update(loop=file["/"])), "more than 64 objects"),
        (create_dataset_replacer(lambda file, _: file.create_dataset("w", (10**6, 10**6), "f8")), "8.0 TB"),
        (
            create_dataset_replacer(lambda file, _: file.create_dataset("w", (9000, 9000), "f4", chunks=True)),
            "declares more",
        ),
        (
            create_dataset_replacer(lambda file, _: file.create_dataset("w", data=np.ones((2, 2)), compression="lzf")),
            "gzip",
        ),
        (create_dataset_replacer(lambda file, _: file.create_dataset("w", data=np.ones((2, 2)))), "dimensions"),
        (create_checkpoint_writer(frequencies=[0]), "cue_frequencies must be positive"),
        (create_checkpoint_writer(frequencies=[1, 1]), "cue_frequencies must be int64 of shape"),
        (create_checkpoint_writer(matrices="WV"), "matrices .* are not valid"),
        (create_checkpoint_writer(largest_outcome_set=9), "largest_outcome_set must be"),
        (create_checkpoint_writer(settings=lexome.Settings(eta=-1)), "eta must be"),
    ],
)
def test_an_invalid_file_is_rejected_with_its_cause(client, tmp_path, write_file, message):
    path = tmp_path / "w.nc"
    write_file(path)
    with pytest.raises((lexome.InvalidInputError, lexome.ExhaustedError), match=message):
        client.import_model("rejected", path)
    assert "rejected" not in client.models()


def test_a_newer_format_is_rejected_and_not_reported_as_corrupt(export_path):
    excluded_ranges = json.loads(export_path.read_bytes()[-512:])["lexome_cells"]
    with h5py.File(export_path, "r+") as file:
        file.attrs["lexome_format"] = 99
    trailer_checksum.write_trailer_checksum(export_path, excluded_ranges)
    with pytest.raises(lexome.LexomeError, match="has format 99") as raised:
        checkpoint_file.CheckpointFile(export_path)
    assert not isinstance(raised.value, lexome.DamagedError)


def test_an_incomplete_or_corrupt_upload_creates_no_model(client, stub, export_path):
    chunk = pb.FilePiece(data=export_path.read_bytes())
    for trailing_requests in [], [pb.ImportRequest(piece={"digest": "0" * 32})]:
        with pytest.raises(grpc.RpcError, match="digest"):
            stub.ImportModel(iter([pb.ImportRequest(model="broken", piece=chunk), *trailing_requests]))
    assert "broken" not in client.models()


def test_a_failed_export_preserves_the_existing_file(client, create_model, export_path):
    model = create_model()
    original_bytes = export_path.read_bytes()
    client.delete(model.name)
    with pytest.raises(lexome.NotFoundError):
        model.export(export_path)
    assert [path.read_bytes() for path in export_path.parent.iterdir()] == [original_bytes]


@pytest.mark.parametrize("seed", range(24))
def test_a_corrupted_file_is_rejected_or_yields_a_valid_model(export_path, tmp_path, import_model, seed):
    path = export_path if seed % 2 else write_weights(tmp_path / "w.nc")
    generator = random.Random(seed)
    data = bytearray(path.read_bytes())
    for offset in generator.sample(
        [offset for offset, byte in enumerate(data) if byte], generator.choice([1, 1, 3, 20])
    ):
        data[offset] = generator.randrange(256)
    path.write_bytes(data)
    try:
        model = import_model(path)
    except (lexome.InvalidInputError, lexome.ExhaustedError) as error:
        assert "cannot import" in str(error)
    else:
        assert np.isfinite(model.weights()).all()
        if seed % 2:
            Oracle(EVENTS).learn(EVENTS).assert_matches(model)


def test_the_converter_process_does_not_import_numba():
    program = "import sys, lexome_server.importing.converter; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
