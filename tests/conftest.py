import signal

import pytest
from hypothesis import settings

from tests import cells
from tests.world import World

# These need a machine of their own, which `scripts/test-kernels` boots.
collect_ignore = ["guests"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A background job starts with these ignored, and every child of the tests would inherit that.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)
for number in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
    signal.signal(number, signal.SIG_DFL)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        cells.refresh()


@pytest.fixture
def world(tmp_path):
    """A host with every kernel feature."""
    return World(tmp_path)


@pytest.fixture(params=[(), ("no-userns",)], ids=["full", "landlock"])
def either(request, tmp_path):
    """Runs the test once on each kernel tier."""
    return World(tmp_path, request.param)
