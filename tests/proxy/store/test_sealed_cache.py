import pytest

from comeagain.proxy.store.sealed_cache import SealedCache


class Entries(dict):
    async def get(self, key):
        return super().get(key)

    async def put(self, key, value):
        self[key] = value


@pytest.mark.anyio
async def test_another_replica_reads_an_entry_that_the_store_cannot():
    stored = Entries()
    await SealedCache(stored).put("digest", b"Who owned the ships?")
    assert await SealedCache(stored).get("digest") == b"Who owned the ships?"
    assert await SealedCache(stored).get("another") is None
    ((name, value),) = stored.items()
    assert "digest" not in name and b"ships" not in value
    stored[name] = value[:-1]
    assert await SealedCache(stored).get("digest") is None
