"""Collects the deviations that the tests measure, and prints them at the end."""

import pytest
from harness import DEVICE

MEASURED = pytest.StashKey[list[str]]()


@pytest.fixture
def check_deviation(request):
    def check(measured, limit):
        line = f"{request.node.name}: {measured:.1e} (limit {limit:.1e})"
        request.config.stash.setdefault(MEASURED, []).append(line)
        assert measured <= limit

    return check


def pytest_terminal_summary(terminalreporter, config):
    if MEASURED in config.stash:
        terminalreporter.section(f"largest error over largest logit, on {DEVICE}")
        for line in config.stash[MEASURED]:
            terminalreporter.line(line)
