"""A test whose path has "interop" in it is marked so, and `-m "not interop"` never imports it."""

import pytest


def pytest_ignore_collect(collection_path, config):
    if "interop" in collection_path.name and config.option.markexpr == "not interop":
        return True
    return None


def pytest_itemcollected(item):
    if "interop" in item.location[0]:
        item.add_marker(pytest.mark.interop)
