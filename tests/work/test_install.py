"""The README's example, from an install outside the checkout."""

import shutil
import sys
import sysconfig

import pytest

from tests.work.projects import use_node
from tests.work.test_node import example
from tests.world import PYTHON, REPO

SHIPPED = ("sandbox", "policies", "profiles")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")


def clone(world):
    source = world.root / "source"
    for name in SHIPPED:
        shutil.copytree(
            REPO / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "sandbox-cell")
        )
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(REPO / name, source)
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        world.git(*words, cwd=source)
    return source


@pytest.mark.parametrize("origin", ["wheel", "git URL"])
def test_the_example_runs_when_installed_from_a(world, origin):
    source, venv = clone(world), world.root / "venv"
    wanted = f"git+file://{source}"
    if origin == "wheel":
        world.plain(*PIP, "wheel", *OFFLINE, "--wheel-dir", world.root, source, check=True)
        [wanted] = world.root.glob("*.whl")
    world.plain(PYTHON, "-m", "venv", "--without-pip", venv, check=True)
    # Tests reach no registry, so it borrows our libraries. That folder's own .pth files stay unread.
    [packages] = venv.glob("lib/python*/site-packages")
    world.write(packages / "libraries.pth", sysconfig.get_path("purelib"))
    install = (venv / "bin/python", *PIP[1:], "install", "--ignore-installed", *OFFLINE, wanted)
    world.plain(*install, check=True)
    shutil.rmtree(source)
    found = world.plain(venv / "bin/python", "-c", "import sandbox; print(sandbox.__file__)")
    assert found.stdout.startswith(str(packages))

    use_node(world, 24)
    run = (venv / "bin/sandbox", "run", "--packet", example(world), "--", "node", "plan.mjs")
    ran = world.plain(*run)
    assert (ran.returncode, ran.stdout.count("wrote")) == (0, 2), ran.stderr
    assert ran.stderr.startswith("plan (A0): needs 3, held 3, exposure 0;")
