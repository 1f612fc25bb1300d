import gc
import zlib

import pytest
import torch

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--whole-sweeps", action="store_true", help="run every case of a sweep")


def pytest_collection_modifyitems(config, items):
    """A sweep keeps a third of its cases, and always the same."""
    if config.getoption("--whole-sweeps") or config.getoption("keyword"):
        return
    left_out = {
        item
        for item in items
        if item.get_closest_marker("sweep") and zlib.crc32(item.name.encode()) % 3
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """A full collection would otherwise walk all that earlier modules have imported."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Extensions report what is never collected as leaked.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _outside_autocast():
    """A block that a test has interrupted stays counted, and autocast then keeps stale weights."""
    yield
    depth = torch.autocast_increment_nesting()
    for _ in range(abs(depth)):
        (torch.autocast_decrement_nesting if depth > 0 else torch.autocast_increment_nesting)()
