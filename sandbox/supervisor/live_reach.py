"""All that changes a run's reach after its launch, and what its record then says."""

import time

from sandbox.base import clock
from sandbox.base.text import storable
from sandbox.gateway.live_grant import Closure, LiveGrant
from sandbox.policy import revocations
from sandbox.policy.decision import Decision
from sandbox.record.model import Record, Revocation
from sandbox.record.store import Store

_CUT_SECONDS = 0.1


class LiveReach:
    def __init__(
        self, run_id: str, decision: Decision, store: Store, parent: "LiveReach | None"
    ) -> None:
        self._run_id, self._store = run_id, store
        self.grant: LiveGrant = LiveGrant(decision.grant, parent.grant if parent else None)
        self._revoked: dict[str, Revocation] = {}

    def obey_orders(self) -> None:
        if not (orders := revocations.pending(self._store.state, self._run_id)):
            return
        for order in (order for order in orders if order.path not in self._revoked):
            reason = storable(order.reason)
            why = "an operator revoked it" + f" ({reason})" * bool(reason)
            self.grant.close(Closure(order.primitives, why, every_port=True))
            closed = {primitive: list(named) for primitive, named in order.primitives.items()}
            self._revoked[order.path] = Revocation(at=clock.stamp(), closed=closed, reason=reason)
        deadline = time.monotonic() + _CUT_SECONDS
        while self.grant.is_cutting:
            if time.monotonic() > deadline:
                return
            time.sleep(0.001)
        for order in orders:
            revocations.mark_done(order)

    def recorded(self, record: Record) -> Record:
        changes = {"revoked": list(self._revoked.values()), "flows": self.grant.closed_flows}
        return record.model_copy(update=changes)
