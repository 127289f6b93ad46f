"""The report: one HTML page with no script, that loads nothing."""

from collections.abc import Iterable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sandbox.base.text import printable
from sandbox.grant.primitives import PRIMITIVES
from sandbox.record.model import Record
from sandbox.review import matrix, timeline, words
from sandbox.review.survey import Survey, Unit
from sandbox.review.tree import Node, forest

# The page stays small however many records go in, and says what it left out.
MOST_UNITS = 300
MOST_RUNS = 500
MOST_DENIALS = 200


def render(survey: Survey) -> str:
    pages = Environment(
        loader=PackageLoader("sandbox.review", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(
        counted=words.count,
        size=words.size,
        moment=words.moment,
        shortened=words.shortened,
        remedy=words.remedy,
        signed_terms=words.signed_terms,
    )
    units = sorted(survey.units.values(), key=_most_exposed_first)
    trees = _latest_trees(forest(survey.runs.values()))
    times = sorted(run.started_at for run in survey.runs.values())
    return pages.get_template("report.html").render(
        survey=survey,
        first=times[0],
        last=times[-1],
        primitives=list(PRIMITIVES.values()),
        marks=matrix.MARKS,
        matrix_row=matrix.row,
        units=units[:MOST_UNITS],
        exposed=sum(bool(unit.latest.exposure) for unit in units),
        unsure=sum(unit.latest.exposure is None for unit in units),
        governed=[unit.latest for unit in units[:MOST_UNITS] if _is_governed(unit.latest)],
        columns=timeline.columns(survey.runs.values()),
        trees=trees,
        runs_drawn=sum(1 for tree in trees for _ in tree.walk()),
        denied=sorted(survey.denied.values(), key=lambda each: -each.times)[:MOST_DENIALS],
        breaches=survey.breaches.most_common(MOST_DENIALS),
    )


def _as_text(value: Any) -> Any:
    """Escaping stops markup. This also spells out control and direction characters."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _most_exposed_first(unit: Unit) -> tuple[int, bool, int, str]:
    exposure = unit.latest.exposure
    return -len(exposure or ()), exposure is not None, -unit.most_exposure, unit.latest.unit


def _is_governed(record: Record) -> bool:
    terms = record.governance
    return any((terms.agent, terms.role, terms.observed, terms.approval, terms.override))


def _latest_trees(roots: list[Node]) -> list[Node]:
    """Newest first, cut to MOST_RUNS runs in all."""
    room = MOST_RUNS

    def cut(nodes: Iterable[Node]) -> list[Node]:
        nonlocal room
        kept = []
        for node in nodes:
            if room == 0:
                break
            room -= 1
            kept.append(Node(node.run, cut(node.children), node.absent))
        return kept

    return cut(reversed(roots))
