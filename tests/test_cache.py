from pathlib import Path

import numpy as np
import pytest

from mammo_tf import InputError
from mammo_tf.data.cache import Cache

KEY = "a" * 64


def create_entry(size):
    return {"pixels": np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)}


def get_disk_bytes(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def test_a_failed_write_uses_no_space(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    cache = Cache(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert (cache.put(KEY, create_entry(1000)), cache.get_used_bytes()) == (False, 0)


@pytest.mark.parametrize("reopen", [False, True])
def test_an_overwritten_entry_counts_once(tmp_path, monkeypatch, reopen):
    monkeypatch.setenv("MAMMO_TF_CACHE_GB", "0.000015")
    cache = Cache(tmp_path)
    for size in (10_000, 12_000, 1000):
        cache = Cache(tmp_path) if reopen else cache
        assert cache.put(KEY, create_entry(size))
        assert cache.get_used_bytes() == get_disk_bytes(tmp_path) > size


def test_clear_removes_entries_that_were_added_after_opening(tmp_path):
    cache = Cache(tmp_path)
    cache.put(KEY, create_entry(1000))
    cache.clear()
    assert (cache.get_used_bytes(), get_disk_bytes(tmp_path)) == (0, 0)


@pytest.mark.parametrize("value", ["nan", "-1", "much"])
def test_an_invalid_size_limit_is_an_error(tmp_path, monkeypatch, value):
    monkeypatch.setenv("MAMMO_TF_CACHE_GB", value)
    with pytest.raises(InputError, match=f"MAMMO_TF_CACHE_GB.*'{value}'"):
        Cache(tmp_path)
