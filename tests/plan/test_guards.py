from array import array

import pytest
from hypothesis import given, settings

from sandbox.errors import Refused
from sandbox.linux.rights import CHANGE, READ, VISIBLE, WRITE
from sandbox.plan import catalog
from sandbox.plan.guard_table import ANY, GLOB, LOCAL, NO_LINK, OWN, STAR, WAY, table_of
from sandbox.plan.guards import Guard, Guards, glob_guard
from sandbox.plan.view import Fence
from tests.plan.guard_cases import cases

RULES = (*catalog.NAMED, *catalog.IN_GIT, glob_guard("/p", "**/*.key", VISIBLE, "deny"))


def fits(words, name):
    if not words:
        return not name
    if words[0] == STAR:
        return any(fits(words[1:], name[cut:]) for cut in range(len(name) + 1))
    ranges, rest = words[1 : 1 + 2 * words[0]], words[1 + 2 * words[0] :]
    pairs = zip(ranges[::2], ranges[1::2], strict=True)
    return bool(name) and any(a <= ord(name[0]) <= b for a, b in pairs) and fits(rest, name[1:])


def flags_at(rows, path, own=()):
    """The table, read as its module's first lines say."""
    flags, live, place = 0, {0}, ""
    for number, row in enumerate(rows):
        live |= {number} if row.kind & ANY and row.parent in live else set()
    for name in path.split("/")[1:]:
        place, flags, before, live = f"{place}/{name}", flags & ~LOCAL, live, set()
        for number, row in list(enumerate(rows))[1:]:
            if row.kind & ANY:
                live |= {number} if number in before or row.parent in live else set()
            elif row.parent in before and (
                fits(array("I", row.part), name)
                if row.kind & GLOB
                else row.part == name.encode("utf-8", "surrogateescape")
            ):
                if row.kind & WAY:
                    live.add(number)
                elif not (flags | OWN * (place in own)) & row.unless:
                    flags = flags & ~row.clears | row.sets
    return flags


@settings(max_examples=100)
@given(cases())
def test_the_table_refuses_what_the_guards_do(case):
    guards, own, tried = case
    rows = table_of(guards)
    assert all(row.parent < number for number, row in enumerate(rows) if number)
    for path in tried:
        assert flags_at(rows, path, own) & VISIBLE == guards.refused(path, own.__contains__), path


@pytest.mark.parametrize(
    ("path", "refused"),
    [
        ("/p/app/.env", VISIBLE),
        ("/p/app/.env.local.example", 0),
        ("/p/.ssh/.env.example", VISIBLE),
        ("/p/.env.example/.env", VISIBLE),
        ("/p/app/.claude/settings.json", CHANGE),
        ("/p/.vscode/tasks.json", CHANGE),
        ("/p/.vscode/extensions.json", 0),
        ("/p/a/new.key", VISIBLE),
        ("/p/node_modules/x/.mcp.json", 0),
        ("/p/node_modules/x/.env", 0),
        ("/p/node_modules/x/a.key", VISIBLE),
        ("/p/node_modules/x/.git/config", CHANGE),
        ("/p/.claude/node_modules/x", CHANGE),
        ("/p/vendor/x/.mcp.json", 0),
        ("/p/vendor/x/.env", VISIBLE),
        ("/p/x/.git/refs/heads/config", 0),
        ("/p/mine/.env", 0),
        ("/p/mine/.git/config", 0),
        ("/p/mine/.git/hooks/pre-commit.sample", 0),
        ("/p/mine/.git/hooks/pre-commit", CHANGE),
        ("/p/mine/.mcp.json", CHANGE),
        ("/p/venv/.env/bin/python", 0),
        ("/p/granted/deep/.env", CHANGE),
        ("/p/granted/a.key", VISIBLE),
    ],
)
def test_what_a_name_takes(path, refused):
    lift = Fence("/p/granted", READ, "read.credential.host")
    guards = Guards(RULES, "/p", exempt=frozenset({"/p/venv/.env"}), lifts=(lift,))
    own = {f"/p/mine/{name}" for name in (".env", ".mcp.json", ".git/config", ".git/hooks")}
    own.add("/p/mine/.git/hooks/pre-commit")
    assert guards.refused(path, own.__contains__) == refused
    assert flags_at(table_of(guards), path, own) & VISIBLE == refused


def test_no_name_above_the_project_counts_inside_it():
    guards = Guards(catalog.NAMED, project := "/r/node_modules/.claude/worktrees/fix")
    assert guards.guard_at(f"{project}/a", WRITE) is None
    assert guards.guard_at(f"{project}/.claude/a", WRITE).path == f"{project}/.claude"


def test_no_symlink_may_stand_on_the_way_to_a_guarded_place():
    autostart = Guard("/h/.config/autostart", (), CHANGE, "create.schedule.host")
    rows = table_of(Guards((*RULES, autostart), "/p"))
    tried = ["/h/.config", "/p/a/.vscode", "/p/a", "/h/.config/a", "/p/node_modules/a/.vscode"]
    assert [path for path in tried if flags_at(rows, path) & NO_LINK] == tried[:2]


def test_too_many_patterns_are_refused_with_the_limit():
    for patterns in ([f"{number}/*.key" for number in range(3000)], ["[a]/" * 40 + "b"]):
        rules = tuple(glob_guard("/p", pattern, VISIBLE, "deny") for pattern in patterns)
        with pytest.raises(Refused, match="limit of 4,096"):
            table_of(Guards(rules))
