"""Decides whether a grant lets a request through to a service."""

from collections.abc import Callable

from sandbox.gateway.ledger import Ledger
from sandbox.gateway.services.follow_ups import FollowUps
from sandbox.gateway.services.model import Service
from sandbox.gateway.services.patterns import Target, parse_target, route
from sandbox.grant.model import Grant
from sandbox.grant.primitives import BUDGET


class Permits:
    def __init__(
        self,
        name: str,
        service: Service,
        grants: tuple[Grant, Grant],
        ledger: Ledger,
        on_forbidden: Callable[[str], None],
    ) -> None:
        """`grants` is the one that is enforced, and the one that the packet asked for."""
        self._name, self._service = name, service
        self._base = parse_target(service.base_path or "/").segments
        self.follow_ups = FollowUps(self._base)
        self._held, self._asked = (
            [primitive for primitive in service.permits if name in grant.instances(primitive)]
            for grant in grants
        )
        self._ledger, self._on_forbidden = ledger, on_forbidden

    def admit(self, method: str, target: Target) -> str:
        """The primitive under which the request passes. Raises Problem, and notes a denial."""
        # The query is left out: it may hold anything, and the record is kept.
        shown = f"{self._name}: {method[:20]} {target.path[:200]}"
        relative = target.below(self._base)
        if relative is None:
            hint = f"the service's paths start with {self._service.base_path}"
            raise self._ledger.deny(self._held[0], shown, hint=hint)
        requests = [(method, relative), *self.follow_ups.originals(method, target)]
        permitting = [
            primitive
            for primitive, routes in self._service.permits.items()
            if any(route(text).permits(*request) for text in routes for request in requests)
        ]
        forbidden = self._service.forbidden
        if any(route(text).forbids(*request) for text in forbidden for request in requests):
            primitive = (permitting or self._held)[0]
            problem = self._ledger.deny(primitive, shown, hint="the policy forbids this route")
            self._on_forbidden(f"a request on a forbidden route of {shown}")
            raise problem
        if not permitting:
            hint = (
                "no primitive permits this route; add it to the service's `permits` in the policy"
            )
            raise self._ledger.deny(self._held[0], shown, hint=hint)
        held = [primitive for primitive in permitting if primitive in self._held]
        if not held:
            raise self._ledger.deny(permitting[0], shown, fix={permitting[0]: [self._name]})
        asked = [primitive for primitive in held if primitive in self._asked]
        # A route that spends is metered, whatever else permits it.
        primitive = BUDGET if BUDGET in (asked or held) else (asked or held)[0]
        if not asked:
            self._ledger.observe(primitive, shown, {primitive: [self._name]})
        return primitive
