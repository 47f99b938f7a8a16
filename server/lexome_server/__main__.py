"""The entry point of an embedded server: `python -m lexome_server DATA_DIRECTORY [MEMORY_BUDGET_BYTES]`."""

import gc
import sys
from pathlib import Path

gc.disable()  # a client is waiting for the start, and imports create almost no garbage

from lexome_protos.errors import LexomeError  # noqa: E402
from lexome_server.application.process import run_server  # noqa: E402
from lexome_server.application.server_config import ServerConfig  # noqa: E402

gc.freeze()
gc.enable()

data_directory = Path(sys.argv[1])
memory_budget_bytes = int(sys.argv[2]) if len(sys.argv) > 2 else None
try:
    run_server(data_directory, ServerConfig(memory=memory_budget_bytes))
except LexomeError as error:
    sys.exit(str(error))
