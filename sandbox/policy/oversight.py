"""What a policy does to a run after deciding on it: at its start, at a breach, and at its end."""

from dataclasses import dataclass, field
from typing import Any, BinaryIO

from sandbox.errors import Refused
from sandbox.policy import approvals, asks, breakers, places, spending
from sandbox.policy.decision import Ask
from sandbox.policy.roles import answerable
from sandbox.policy.source import Source
from sandbox.record.envelope import Envelope
from sandbox.record.store import Store


@dataclass(frozen=True)
class Oversight:
    """`asked` is None unless the run meets a gate."""

    source: Source
    ask: Ask
    asked: dict[str, Any] | None = None
    approval: Envelope | None = None
    _places: dict[str, BinaryIO] = field(default_factory=dict)

    def admit(self, store: Store, run_id: str) -> None:
        with store.transaction():
            if self.ask.agent:
                breakers.refuse_if_tripped(store, answerable(self.source.policy, self.ask.agent))
            if self.ask.parent:
                return
            try:
                self._take_place(store, run_id)
                if self.asked and not self.approval:
                    raise Refused("this run needs an approval, and has none")
                if self.asked and self.approval:
                    approvals.use(store, self.source, self.asked, self.approval, run_id)
                asks.remember(store, run_id, self.ask)
            except BaseException:
                self.release(run_id)
                raise

    def trip(self, store: Store, reason: str) -> None:
        if self.ask.agent and not self.ask.dry:
            breakers.trip(store, self.ask.agent, reason)

    def release(self, run_id: str) -> None:
        if place := self._places.pop(run_id, None):
            places.give_back(place)

    def _take_place(self, store: Store, run_id: str) -> None:
        policy = self.source.policy
        over_pace = policy.budget.over_pace if policy.budget else None
        tighter = over_pace.parallel_runs if over_pace else None
        limit, rule = policy.parallel_runs, "parallel_runs: the policy"
        if limit is None and tighter is None:
            return
        is_tighter = tighter is not None and (limit is None or tighter < limit)
        if is_tighter and spending.posture(store, policy.budget):
            limit, rule = tighter, "parallel_runs: the month is on pace to overspend, so the policy"
        self._places[run_id] = places.take(store.state, run_id, limit, rule)
