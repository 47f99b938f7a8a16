"""The identity of a list of event files, by which the server finds an interrupted run and detects changed input.

Checkpoints store the name and the fingerprint, so the bytes that are hashed here are part of the storage format.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import xxhash

from lexome.io.options import ReaderOptions
from lexome_protos.errors import InvalidInputError
from lexome_protos.v1 import lexome_pb2 as pb

# For each of these options, the package whose version can affect the events.
_VERSIONED_DEPENDENCIES = {"shuffle": "numpy", "lemmas": "simplemma"}


def build_source_message(paths: Sequence[Path], options: ReaderOptions) -> pb.Source:
    """Return a name derived from the first of `paths`, and a fingerprint of `options` and of all files' contents.

    The name omits the other paths so that a list with an added file is reported as changed, not as unknown. It is
    hashed because users share checkpoints.

    Raises:
        InvalidInputError: A file cannot be read.
    """
    fingerprint_input = b"".join([_serialize_options(options), *map(_hash_file, paths)])
    return pb.Source(
        name=xxhash.xxh3_128_hexdigest(os.fsencode(paths[0].resolve())),
        fingerprint=xxhash.xxh3_128_hexdigest(fingerprint_input),
    )


def _serialize_options(options: ReaderOptions) -> bytes:
    """Return the changed options by external name, with the dependency versions, as a Python literal.

    An example is `[{'epochs': 3, 'shuffle': 7}, [['2.1.0']]]`. The result is empty if no option is changed.
    """
    keywords = options.get_changed_keywords()
    # A run without `skip_bad` stops at the first invalid line, and up to that line the option has no effect.
    keywords.pop("skip_bad", None)
    if not keywords:
        return b""
    versions = [_find_versions(package) for name, package in _VERSIONED_DEPENDENCIES.items() if name in keywords]
    return repr([keywords, versions]).encode()


def _find_versions(package: str) -> list[str]:
    from importlib import metadata  # slow to import

    return [distribution.version for distribution in metadata.distributions(name=package)]


def _hash_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).digest()
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
