import os

import pytest
from click.testing import CliRunner

from sandbox.cli.main import cli
from sandbox.record.keys import launcher_key
from sandbox.record.store import Store


@pytest.fixture
def sandbox(world, monkeypatch):
    """Runs a command in this process, in the world's project and with its environment."""
    monkeypatch.chdir(world.project)
    for name in [name for name in os.environ if name.startswith(("SANDBOX_", "XDG_"))]:
        monkeypatch.delenv(name)
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)

    runner = CliRunner()
    runner.mix_stderr = False  # For click 8.1, the lowest allowed. Later ones keep the two apart.

    def invoke(*arguments, env=None):
        words = [str(word) for word in arguments]
        # With colour on, click does not strip the escape sequences that some tests look for.
        return runner.invoke(cli, words, env=env, color=True, catch_exceptions=False)

    return invoke


@pytest.fixture
def launcher(world):
    return launcher_key(str(world.state))


@pytest.fixture
def store(world):
    with Store(str(world.state)) as opened:
        yield opened
