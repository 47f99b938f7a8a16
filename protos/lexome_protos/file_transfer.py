"""Transfer of a file in either direction, as a stream of chunks that ends with the file's digest."""

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import xxhash

from lexome_protos.errors import InvalidInputError
from lexome_protos.v1 import lexome_pb2 as pb

CHUNK_SIZE_BYTES = 2**20


def iter_file_chunks(file: BinaryIO) -> Iterator[pb.FilePiece]:
    """Yield the remaining contents of `file` in chunks, and then a chunk that has only their digest."""
    hasher = xxhash.xxh3_128()
    while data := file.read(CHUNK_SIZE_BYTES):
        hasher.update(data)
        yield pb.FilePiece(data=data)
    yield pb.FilePiece(digest=hasher.hexdigest())


def write_file_chunks(chunks: Iterable[pb.FilePiece], write: Callable[[bytes], object]) -> None:
    """Pass the data of each chunk to `write`, up to the chunk that has the digest.

    Raises:
        InvalidInputError: The digest is missing or does not match the data.
    """
    hasher = xxhash.xxh3_128()
    for chunk in chunks:
        data = chunk.data  # each access copies the bytes
        hasher.update(data)
        write(data)
        if chunk.digest:
            if chunk.digest != hasher.hexdigest():
                raise InvalidInputError("the file's data does not match its digest")
            return
    raise InvalidInputError("the file ended before a chunk with its digest")
