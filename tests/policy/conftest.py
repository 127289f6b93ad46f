from datetime import UTC, datetime

import pytest

from sandbox.base import clock
from tests.policy.desk import Desk


@pytest.fixture
def desk(world, monkeypatch):
    monkeypatch.chdir(world.project)
    for name in ("HOME", "SANDBOX_STATE_DIR"):
        monkeypatch.setenv(name, world.env[name])
    for name in ("SANDBOX_RUN", "CLAUDE_PROJECT_DIR"):
        monkeypatch.delenv(name, raising=False)
    desk = Desk(world)
    yield desk
    desk.store.close()


@pytest.fixture
def set_clock(monkeypatch):
    def set_to(*moment):
        monkeypatch.setattr(clock, "now", lambda: datetime(*moment, tzinfo=UTC))

    return set_to
