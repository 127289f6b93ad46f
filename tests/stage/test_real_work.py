"""An install, a build and a commit work in a stage, and outside it once it is applied."""

import pytest

from tests.stage.staging import GIT, stage, staged, tree
from tests.world import node_folder

pytestmark = pytest.mark.slow


def test_npm_install_a_build_and_a_commit(world):
    world.env["PATH"] = f"{node_folder(24)}:{world.env['PATH']}"
    tool = {"name": "greeter", "bin": {"greet": "cli.js"}}
    for version in ("1.0.0", "2.0.0"):
        world.write(world.outside / "package/package.json", tool | {"version": version})
        program = f'#!/usr/bin/env node\nconsole.log(`#define SAID "{version}"`)'
        world.write(world.outside / "package/cli.js", program)
        world.plain("tar", "czf", f"{version}.tgz", "-C", world.outside, "package", check=True)
    world.write("package.json", {"scripts": {"build": "greet > said.h && make -s"}})
    world.write("main.c", '#include <stdio.h>\n#include "said.h"\nint main() { puts(SAID); }\n')
    world.write("Makefile", "main: main.c said.h\n\tcc -o main main.c\n")
    world.write(".gitignore", "node_modules/\nmain\n")
    world.git("init", "-q")
    # To replace the first version, npm renames its folder.
    install = "npm install --offline --no-audit ./{}.tgz"
    world.plain("sh", "-ec", install.format("1.0.0"), check=True)
    before = tree(world.project)

    work = f"{install.format('2.0.0')}; npm run build; git add -A; git commit -qm built; ./main"
    assert staged(world, work, packet=GIT).stdout.endswith("2.0.0\n")
    assert tree(world.project) == before
    assert "folded   node_modules/" in stage(world, "show", "s")
    stage(world, "apply", "s")
    check = "make -q; ./main; git fsck; git status -s; npm ls >&2; npm run -s build; ./main"
    done = world.plain("sh", "-ec", check)
    assert (done.returncode, done.stdout) == (0, "2.0.0\n2.0.0\n"), done.stderr
    assert world.git("log", "--format=%s") == "built\n"
