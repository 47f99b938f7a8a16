import pytest


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes bytes, or a string as UTF-8, to a temporary file and returns its path."""

    def write_contents(contents, name="events.tab"):
        path = tmp_path / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write_contents
