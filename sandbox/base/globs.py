"""The one meaning of a glob: what it matches, and when one covers another. No I/O.

In a name, `*`, `?` and `[...]` are fnmatch's, and match a leading dot too. In a path they stay
within one part, `**` stands for any number of parts, and a match includes all that lies below it.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase, translate
from functools import lru_cache
from itertools import pairwise, zip_longest

ANY_PARTS = "**"
# Coverage can take exponential time. Past this many steps the answer is no.
_MAX_STEPS = 20_000
_TOKEN = r"(?s)\[!?+\]?+[^\]]*\]|."


def is_glob(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def matches_name(pattern: str, name: str) -> bool:
    """A name such as `[id].js` also matches itself."""
    # Compiling a pattern is slow, so its longest plain part is looked for first.
    return name == pattern or (_plain_part(pattern) in name and fnmatchcase(name, pattern))


def matches_stars(pattern: str, text: str) -> bool:
    """For text in which `?` and `[` are ordinary, such as a URL's path: only `*` is special."""
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(matches_name(pattern, name) for pattern in patterns)


@lru_cache(maxsize=256)
def any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """`is_among` as one expression, for many names."""
    readings = [*map(translate, patterns), *(rf"{re.escape(p)}\Z" for p in patterns if "[" in p)]
    return re.compile("|".join(readings) or "(?!)")


def letters_of(pattern: str) -> list[list[tuple[int, int]] | None]:
    """For each letter of a name's pattern, the ranges of code points that fit. None is `*`."""
    found: list[list[tuple[int, int]] | None] = []
    for token in re.findall(_TOKEN, pattern):
        # A set of letters starts and ends at letters that it spells.
        edges = sorted({0, 0x110000, *(ord(one) + step for one in token for step in (0, 1))})
        fitting = [(a, b - 1) for a, b in pairwise(edges) if matches_name(token, chr(a))]
        found.append(None if token == "*" else [(0, 0x10FFFF)] if token == "?" else fitting)
    return found


def parts_of(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def split_glob(glob: str) -> tuple[str, str]:
    """The folder that its plain parts lead to, and the pattern from there."""
    parts = glob.split("/")
    first = next(index for index, part in enumerate(parts) if is_glob(part))
    return "/".join(parts[:first]) or ("/" if glob[0] == "/" else "."), "/".join(parts[first:])


def matches_path(pattern: str, path: str) -> bool:
    """Whether `path`, which is no glob, is or lies below a match. Both start in one folder."""
    return _leads_into(parts_of(pattern), parts_of(path), as_globs=False)


def matches_segments(pattern: Sequence[str], segments: Sequence[str]) -> bool:
    """Whether a URL's path is a match, and not merely below one. See `matches_stars`."""
    return len(segments) in _consumed(pattern, segments, matches_stars)


def covers_segments(wide: Sequence[str], narrow: Sequence[str]) -> bool:
    """Whether `wide` matches every URL path that `narrow` does. Only a star takes a star."""
    return len(narrow) in _consumed(
        wide, narrow, lambda word, part: part != ANY_PARTS and matches_stars(word, part)
    )


def segments_may_meet(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether one URL path could match both. In doubt it could."""
    for ours, theirs in zip_longest(one, other):
        if ANY_PARTS in (ours, theirs):
            return True
        if ours is None or theirs is None:
            return False
        if "*" in ours and "*" in theirs:
            starts = sorted(part.partition("*")[0] for part in (ours, theirs))
            if not starts[1].startswith(starts[0]):
                return False
        elif not matches_stars(ours, theirs) and not matches_stars(theirs, ours):
            return False
    return True


def covers_path(wide: str, narrow: str) -> bool:
    """Whether each match of `narrow` is, or lies below, a match of `wide`."""
    return _leads_into(parts_of(wide), parts_of(narrow), as_globs=True)


def may_overlap(one: str, other: str) -> bool:
    """Whether a match of one could be, or hold, a match of the other. In doubt it could."""
    for ours, theirs in zip(parts_of(one), parts_of(other), strict=False):
        if ANY_PARTS in (ours, theirs):
            return True
        if is_glob(ours) and is_glob(theirs):
            continue
        if not matches_name(ours, theirs) and not matches_name(theirs, ours):
            return False
    return True


def covers_name(wide: Sequence[str], narrow: str) -> bool:
    """Whether each name that `narrow` matches is matched by one of `wide`."""
    if narrow in wide or not is_glob(narrow):
        return is_among(narrow, wide)
    # Looks for a name that tells them apart, a letter at a time, with both as automata.
    patterns = [re.findall(_TOKEN, pattern) for pattern in (narrow, *wide)]
    # A set of letters starts and ends at letters that it spells, so these stand for all others.
    spelled = {ord(letter) for letter in "".join((narrow, *wide))}
    letters = {chr(min(code + step, 0x10FFFF)) for code in spelled for step in (0, 1)} | {"\0"}
    start = _past_stars(patterns, {(index, 0) for index in range(len(patterns))})
    seen, waiting, steps = {start}, [start], 0
    while waiting:
        places = waiting.pop()
        if {index for index, at in places if at == len(patterns[index])} == {0}:
            return False
        if (steps := steps + len(places)) > _MAX_STEPS:
            return False
        for letter in letters:
            after = _past_stars(patterns, _stepped(patterns, places, letter))
            if after not in seen and any(index == 0 for index, _ in after):
                seen.add(after)
                waiting.append(after)
    return True


Places = frozenset[tuple[int, int]]


def _stepped(patterns: list[list[str]], places: Places, letter: str) -> set[tuple[int, int]]:
    return {
        (index, at + (token != "*"))
        for index, at in places
        for token in patterns[index][at : at + 1]
        if fnmatchcase(letter, token)
    }


def _past_stars(patterns: list[list[str]], places: set[tuple[int, int]]) -> Places:
    for index, at in list(places):
        while patterns[index][at : at + 1] == ["*"]:
            places.add((index, at := at + 1))
    return frozenset(places)


def _leads_into(pattern: list[str], parts: list[str], *, as_globs: bool) -> bool:
    def takes(word: str, part: str) -> bool:
        if as_globs:
            return part != ANY_PARTS and covers_name([word], part)
        return matches_name(word, part)

    return bool(_consumed(pattern, parts, takes))


def _consumed(
    pattern: Sequence[str], parts: Sequence[str], takes: Callable[[str, str], bool]
) -> set[int]:
    """How many of the first parts the whole pattern can stand for. It never backtracks."""
    reached = {0}
    for word in pattern:
        if word == ANY_PARTS:
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and takes(word, parts[at])}
        if not reached:
            break
    return reached


@lru_cache(maxsize=1024)
def _plain_part(pattern: str) -> str:
    return max(pattern.partition("[")[0].replace("?", "*").split("*"), key=len)
