"""The policy's flows, as they bind one tree of runs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from sandbox.errors import Refused
from sandbox.gateway.live_grant import Flow
from sandbox.grant import primitives as p
from sandbox.grant.coverage import is_path
from sandbox.grant.excess import overlap
from sandbox.grant.leaks import Held, listed
from sandbox.grant.model import Primitives
from sandbox.policy import gates
from sandbox.policy.decision import Decision

if TYPE_CHECKING:
    from sandbox.policy.model import Policy


class Binding(NamedTuple):
    """`cause` is set if the flow is closed from the start, and `can_close` if it ever may be."""

    flow: Flow
    cause: str | None
    can_close: bool

    def __str__(self) -> str:
        flow = self.flow
        when = (
            f"from the start, since {self.cause}" if self.cause else f"after {listed(flow.after)}"
        )
        verb = "waits for a person" if flow.asks else "is refused"
        return f"{flow.name}: {listed(flow.closes)} {verb} {when}"


def binding(
    decision: Decision, held: Held, askable: Primitives, project: str, tier: str
) -> list[Binding]:
    """Each flow, for the run at the top of a tree. Raises Refused if one cannot be held."""
    assert decision.oversight
    root = (decision.role and decision.role.site and decision.role.site.project) or project
    most = {kind: (*held.get(kind, ()), *askable.get(kind, ())) for kind in {**held, **askable}}
    bound = list(_each(decision.oversight.source.policy, most, project, root))
    for flow, _, can_close in bound:
        if can_close and tier == "node":
            raise Refused(
                f"isolation: the node tier cannot hold the flow {flow.name}; use a kernel tier"
            )
    return bound


def _each(policy: "Policy", held: Primitives, project: str, root: str) -> Iterator[Binding]:
    for name, rule in policy.flows.items():
        seen = {kind: named for kind, named in rule.after.items() if kind in p.THROUGH_GATEWAY}
        unseen = {kind: named for kind, named in rule.after.items() if kind not in seen}
        after, closes = (gates.placed(table, root, {}) for table in (seen, rule.closes))
        # The trace can be misled about files, so holding the read counts as having read.
        read = gates.touches(held, unseen, project, root)
        read = read or _read_by_other_name(held, unseen, project, root)
        cause = f"the run holds {read[0]}" if read else None
        can_close = bool(cause or overlap(held, after))
        yield Binding(Flow(name, after, closes, rule.ask is not None), cause, can_close)


def _read_by_other_name(held: Primitives, after: Primitives, project: str, root: str) -> list[str]:
    """A path that a flow names is read by whichever primitive reaches it, the project's too."""

    def places(table: Primitives, kind: str, start: str) -> Primitives:
        reads = p.PRIMITIVES[kind].reads_only and kind not in (p.SELF, p.EXECUTE)
        named = tuple(one for one in table[kind] if reads and is_path(kind, one))
        return gates.placed({p.READ_HOST: named}, start, {}) if named else {}

    return [
        ours
        for ours in held
        if any(overlap(places(held, ours, project), places(after, kind, root)) for kind in after)
    ]
