"""The asyncio client. It has the methods of the synchronous client as coroutines, and also accepts async iterables.

Each call runs the synchronous method on a thread, so retries, uploads and validation have one implementation.
"""

from lexome.aio.client import Client
from lexome.aio.client_context import ClientContextManager, connect, open
from lexome.aio.model import Model, Space

__all__ = ["Client", "ClientContextManager", "Model", "Space", "connect", "open"]
