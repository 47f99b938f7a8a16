"""Write the golden files of the installed release to a directory.

    PYTHONPATH=tests/support python tests/golden/generate.py tests/golden/VERSION

Run it once per release, with that release installed. The files of a release never change afterwards.
"""

import argparse
import json
import pickle
import tarfile
import tempfile
from pathlib import Path

import lexome
import public_interface
import stored_state


def write_interface_files(output_directory, work_directory):
    with public_interface.start_server_process(work_directory / "interface-data") as server:
        descriptions = public_interface.describe_running_server(server, work_directory)
    descriptions["python_api"] = public_interface.describe_python_api()
    descriptions["commands"] = public_interface.describe_commands()
    descriptions["protocol"] = public_interface.describe_protocol()
    for topic, lines in descriptions.items():
        (output_directory / f"{topic}.txt").write_text("\n".join(sorted(set(lines))) + "\n")


def write_stored_state(output_directory, work_directory):
    archive_path = output_directory / "data.tar.gz"
    stored_state.write_data_archive(archive_path, work_directory)
    data_directory = work_directory / "extracted"
    with tarfile.open(archive_path) as archive:
        archive.extractall(data_directory, filter="data")
    expected = {}
    with lexome.open(data_directory) as client:
        for name in public_interface.MODEL_SETTINGS:
            expected[name] = stored_state.query_model(client, name)
        for name in stored_state.INTERRUPTED_MODELS:
            expected[name] = stored_state.resume_model(client, name, work_directory)
        expected["reader"] = stored_state.evaluate_with_stored_options(data_directory, work_directory)
        (output_directory / "values.pkl").write_bytes(pickle.dumps(stored_state.compute_public_values(client)))
    for name, estimator in stored_state.fit_estimators().items():
        pickle_path = output_directory / f"{name}.pickle"
        pickle_path.write_bytes(pickle.dumps(estimator))
        expected[name] = stored_state.query_pickle(pickle_path)
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as work_directory:
        write_interface_files(output_directory, Path(work_directory))
        write_stored_state(output_directory, Path(work_directory))


if __name__ == "__main__":
    main()
