from contextlib import asynccontextmanager

import pytest

import lexome.aio


@pytest.fixture
def open_model_pair(server, create_model):
    """Return an async context manager that yields an asyncio client, and a new model's asyncio and sync handles."""

    @asynccontextmanager
    async def open_pair(**settings):
        sync_model = create_model(**settings)
        async with lexome.aio.connect(server.address) as async_client:
            yield async_client, await async_client.model(sync_model.name), sync_model

    return open_pair
