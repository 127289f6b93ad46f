"""Runs real test suites outside a sandbox and on both kernel tiers, and prints what differs.

It needs Debian's python3 and libpython3.11-testsuite, git, npm, and the PyPI and npm registries.
Exits 1 if any test's result differs, and 2 if a suite could not be run.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

PYTHON = "/usr/bin/python3"
MODULES = (
    "test_os test_shutil test_tempfile test_subprocess test_posix test_pathlib test_fcntl "
    "test_selectors test_pty test_glob test_fileio test_mmap test_openpty test_tarfile "
    "test_compileall test_httpservers test_asyncio.test_unix_events test_asyncio.test_streams"
)
CLICK, PYTEST = "click==8.1.8", "pytest==8.3.5"
RESOLVE = "resolve@1.22.10"
RESOLVE_TEST_TOOLS = (
    "tape@5.9.0 array.prototype.map@1.0.8 copy-dir@1.3.0 mkdirp@0.5.6 mv@2.1.1 object-keys@1.1.1 "
    "rimraf@2.7.1 semver@6.3.1 tmp@0.0.31"
)
PLACES = ("outside", "full", "landlock")
GRANT = {"read.file.project": True, "write.file.project": True, "execute.process.host": True}
SUITE_SECONDS = 900

# For each test: its result, and the last words of a failure or a skip.
Results = dict[str, tuple[str, str]]


@dataclass(frozen=True)
class Suite:
    """`command` runs in `project`. `results` reads what it left there, or what it printed."""

    project: Path
    command: list[str]
    results: Callable[[Path, str], Results]


def prepare(*argv: str | Path, cwd: Path) -> str:
    return subprocess.run(argv, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def unpacked(folder: Path, pattern: str) -> Path:
    """Moves the one folder in the archive to `project`."""
    with tarfile.open(next(folder.glob(pattern))) as archive:
        top = archive.getnames()[0].partition("/")[0]
    prepare("tar", "-x", "--no-same-owner", "-f", next(folder.glob(pattern)), cwd=folder)
    return (folder / top).rename(folder / "project")


def cpython(folder: Path, modules: list[str]) -> Suite:
    (folder / "project").mkdir()
    # Its tests then work in the project, and not in the run's own scratch space.
    options = [f"--tempdir={folder}/project/work", "--timeout=300", "--junit-xml=results.xml"]
    command = [PYTHON, "-m", "test", *options, *modules]
    return Suite(folder / "project", command, junit)


def pypi(folder: Path, _: list[str]) -> Suite:
    pip = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
    prepare(*pip, "download", "--no-deps", "--no-binary=click", CLICK, cwd=folder)
    project = unpacked(folder, "*.tar.gz")
    prepare(PYTHON, "-m", "venv", "--without-pip", "venv", cwd=project)
    prepare(*pip, "--python=venv/bin/python", "install", ".", PYTEST, cwd=project)
    return Suite(project, ["venv/bin/python", "-m", "pytest", "--junit-xml=results.xml"], junit)


def npm(folder: Path, _: list[str]) -> Suite:
    prepare("npm", "pack", "--silent", RESOLVE, cwd=folder)
    project = unpacked(folder, "*.tgz")
    # Only what its tests need: its linters are many times the size.
    manifest = json.loads((project / "package.json").read_text())
    manifest["devDependencies"] = dict(one.split("@") for one in RESOLVE_TEST_TOOLS.split())
    (project / "package.json").write_text(json.dumps(manifest))
    prepare("npm", "install", "--silent", "--ignore-scripts", "--no-audit", cwd=project)
    # One test needs this empty folder, which a tarball cannot carry.
    (project / "test/symlinks/dest/node_modules").mkdir(parents=True, exist_ok=True)
    command = ["npm", "run", "--ignore-scripts", "--no-update-notifier", "tests-only"]
    return Suite(project, command, tap)


SUITES = {"cpython": cpython, "pypi": pypi, "npm": npm}


def junit(project: Path, _: str) -> Results:
    found: Results = {}
    if (report := project / "results.xml").exists():
        for case in ElementTree.parse(report).iter("testcase"):
            name = ".".join(filter(None, (case.get("classname"), case.get("name"))))
            marks = [one for one in case if one.tag in ("error", "failure", "skipped")]
            why = "".join(one.get("message") or one.text or "" for one in marks[:1])
            found[name] = (marks[0].tag if marks else "passed", why.strip().partition("\n")[0])
        report.unlink()
    return found


def tap(_: Path, printed: str) -> Results:
    """An assertion is named by its test and its place there, since its text holds paths."""
    found: Results = {}
    test, counts = "", Counter[str]()
    for line in printed.splitlines():
        if line.startswith("# "):
            test = line[2:]
        elif match := re.match(r"(ok|not ok) \d+ ?(.*)", line):
            counts[test] += 1
            result = "passed" if match[1] == "ok" else "failure"
            found[f"{test} #{counts[test]}"] = (result, match[2])
    return found


def run(suite: Suite, place: str, folder: Path) -> Results:
    """Each place gets a fresh copy of the project at the same path, and a made-up HOME."""
    pristine, home, packet = folder / "pristine", folder / f"home-{place}", folder / "packet.json"
    if pristine.exists():
        shutil.rmtree(suite.project)
        shutil.copytree(pristine, suite.project, symlinks=True)
    else:
        shutil.copytree(suite.project, pristine, symlinks=True)
    home.mkdir()
    packet.write_text(json.dumps({"grant": GRANT}))
    node = Path(shutil.which("node") or "/usr/bin/node").parent
    env = {"PATH": f"/usr/bin:/bin:{node}", "HOME": str(home), "LANG": "C.UTF-8"}
    launcher = [sys.executable, "-m", "sandbox", "run", "--packet", str(packet), "--isolation"]
    argv = suite.command if place == "outside" else [*launcher, place, "--", *suite.command]
    began = time.monotonic()
    done = subprocess.run(
        argv,
        cwd=suite.project,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=SUITE_SECONDS,
    )
    if not (results := suite.results(suite.project, done.stdout)):
        raise RuntimeError(f"no results ({place}):\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    tally = Counter(result for result, _ in results.values())
    counted = ", ".join(f"{count} {result}" for result, count in tally.most_common())
    print(f"  {place}: {counted}; {time.monotonic() - began:.0f} s", flush=True)
    return results


def differences(outside: Results, inside: Results) -> list[str]:
    lines = []
    for name in sorted(outside.keys() | inside.keys()):
        (was, why_was), (now, why) = (one.get(name, ("absent", "")) for one in (outside, inside))
        if was != now:
            lines.append(ascii(f"{name}: {was} -> {now}: {(why or why_was)[:160]}")[1:-1])
    return lines


def compare(name: str, modules: list[str], tiers: list[str]) -> int:
    """How many results differ."""
    print(name, flush=True)
    count = 0
    with tempfile.TemporaryDirectory(prefix="real-") as temporary:
        folder = Path(temporary)
        suite = SUITES[name](folder, modules)
        # As in a real checkout there are guarded paths, so the launcher has to fence them.
        prepare("git", "init", "--quiet", cwd=suite.project)
        (suite.project / ".env").write_text("TOKEN=made-up\n")
        outside = run(suite, "outside", folder)
        for tier in tiers:
            lines = differences(outside, run(suite, tier, folder))
            print("".join(f"    {line}\n" for line in lines), end="", flush=True)
            count += len(lines)
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--tier", action="append", choices=PLACES[1:], help="default: both")
    parser.add_argument("--module", action="append", help="a module of CPython's suite")
    given = parser.parse_args()
    modules, tiers = given.module or MODULES.split(), given.tier or list(PLACES[1:])
    try:
        count = sum(compare(name, modules, tiers) for name in given.suite or SUITES)
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        print(f"compare_real_software: {error}", file=sys.stderr)
        return 2
    print(f"{count} results differ")
    return 1 if count else 0


if __name__ == "__main__":
    sys.exit(main())
