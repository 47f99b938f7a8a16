"""The examples in the docstrings of Client and Model produce the output that they show."""

import doctest
import re
from pathlib import Path
from unittest import mock

import pytest

import lexome.client
import lexome.model
from processes import start_server_process

API_REFERENCE = Path(__file__).parents[3] / "docs/api.md"
EXAMPLES = [
    example
    for module in (lexome.client, lexome.model)
    for example in doctest.DocTestFinder().find(module, globs={})
    if example.examples
]


@pytest.fixture(scope="module")
def server_address(tmp_path_factory):
    """A server in a separate process, because doctest would capture its log as output."""
    with start_server_process(tmp_path_factory.mktemp("examples") / "data") as (_, address):
        yield address


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_produces_its_documented_output(example, server_address):
    setup_code = re.search(r"```python\n(.*?)```", API_REFERENCE.read_text(encoding="utf-8"), re.DOTALL)[1]
    with lexome.connect(server_address) as client, mock.patch("lexome.open", return_value=client):
        for model_name in client.models():
            client.delete(model_name)
        exec(setup_code, example.globs)
        assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
