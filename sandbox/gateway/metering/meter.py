"""Holds a service's calls to the run's models, altitude and budget."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sandbox.base.globs import matches_stars
from sandbox.base.text import printable
from sandbox.errors import SandboxError
from sandbox.gateway.ledger import Ledger
from sandbox.gateway.metering.budget import Budget, Cost, Exhausted
from sandbox.gateway.metering.model_calls import ModelCall
from sandbox.gateway.metering.usage import Usage, UsageReader
from sandbox.gateway.problems import Problem
from sandbox.gateway.services.model import Price, Service
from sandbox.grant.model import Grant
from sandbox.grant.primitives import BUDGET

# Payment Required. The SDKs retry 408, 409, 429 and 5xx.
EXHAUSTED = 402
# How long a call waits for others to hand back what they reserved.
QUEUE_SECONDS = 300.0
_FREE = Price(call=0)


@dataclass
class Charge:
    """A call's reservation. Whoever forwards the call fills in `sent` and `reader`.

    One without `prices` is only counted.
    """

    reserved: Cost
    prices: list[Price]
    reply_tokens: int | None = None
    sent: bool = False
    reader: UsageReader | None = None


class Meter:
    def __init__(
        self, name: str, service: Service, grant: Grant, budget: Budget, ledger: Ledger
    ) -> None:
        self._name, self._service = name, service
        self._grant, self._budget, self._ledger = grant, budget, ledger

    def check(self, call: ModelCall) -> None:
        for model in call.models:
            for allowed, where in (
                (self._service.models, "the service's `models` in the policy"),
                (self._grant.models, "the packet's `models`"),
            ):
                if allowed is not None and not any(matches_stars(m, model) for m in allowed):
                    raise self._deny(f"model {_shown(model)}", f"add it to {where}")
        if self._grant.altitude == "A1" and call.has_tools:
            raise self._deny("tools", 'a call at A1 may carry no tools; declare "altitude": "A2"')

    def check_opaque(self, request: str) -> None:
        """A request of an unknown shape may hide models and tools, and has no known bound."""
        chooses_models = self._grant.models is not None or self._service.models is not None
        if self._budget.bounds_tokens or chooses_models or self._grant.altitude == "A1":
            raise self._deny(
                request,
                "the gateway cannot meter this API; it passes only above A1, "
                "with no `models` and no limit on tokens or dollars",
            )

    async def reserve_request(self, primitive: str, abandoned: Callable[[], bool]) -> Charge:
        """For a request that is no call to a model. Only one that spends needs a price."""
        if self._service.kind == "http" and (primitive == BUDGET or self._service.price("")):
            return await self.reserve_call(abandoned)
        with self._or_exhausted():
            self._budget.count_calls(1)
        return Charge(Cost(calls=1), [])

    async def reserve_call(self, abandoned: Callable[[], bool]) -> Charge:
        """For a request that has no tokens to count."""
        price = self._price("")
        cost = Usage().cost(price)
        with self._or_exhausted():
            await self._reserve(abandoned, cost, Cost(), 0, 0)
        return Charge(cost, [price])

    async def reserve(self, call: ModelCall, abandoned: Callable[[], bool]) -> Charge:
        prices = [self._price(model) for model in call.models]
        tokens = call.input_tokens
        inputs = [Usage(input=tokens), Usage(cache_write=tokens if call.writes_cache else 0)]
        request, per_token = _dearest(inputs, prices), _dearest([Usage(0, call.replies)], prices, 0)
        least, most = call.reply_range
        with self._or_exhausted():
            for model in call.models:
                self._budget.check_model(model)
            length = await self._reserve(abandoned, request, per_token, least, most)
        bound = length if self._budget.bounds_tokens else None
        return Charge(request.plus(per_token, length), prices, bound)

    def settle(self, charge: Charge) -> None:
        if not charge.prices:
            if not charge.sent:
                self._budget.count_calls(-1)
            return
        spent = charge.reserved if charge.sent else Cost()
        if charge.reader and (usage := charge.reader.usage):
            spent = _dearest([usage], charge.prices)
        self._budget.settle(charge.reserved, spent)

    async def _reserve(
        self, abandoned: Callable[[], bool], request: Cost, per_token: Cost, least: int, most: int
    ) -> int:
        deadline = time.monotonic() + QUEUE_SECONDS
        # The calls that it waits for may be another run's, on another loop.
        while (length := self._budget.reserve(request, per_token, least, most)) is None:
            await asyncio.sleep(0.02)
            if abandoned() or time.monotonic() > deadline:
                raise Exhausted("calls that are still running have reserved the rest of it")
        return length

    def _price(self, model: str) -> Price:
        price = self._service.price(model)
        if price is None and self._budget.needs_prices:
            raise self._deny(
                f"model {_shown(model)}" if model else "call",
                "dollars are limited and this has no price; add it to the service's `prices`",
            )
        return price or _FREE

    @contextmanager
    def _or_exhausted(self) -> Iterator[None]:
        try:
            yield
        except Exhausted as error:
            raise self._deny("spend", f"the budget is exhausted: {error}", EXHAUSTED) from None
        except SandboxError as error:
            raise Problem(503, f"the budget cannot be checked: {error}") from None

    def _deny(self, what: str, hint: str, status: int = 403) -> Problem:
        return self._ledger.deny(BUDGET, f"{self._name}: {what}", hint=hint, status=status)


def _dearest(usages: list[Usage], prices: list[Price], calls: int = 1) -> Cost:
    costs = (usage.cost(price, calls) for usage in usages for price in prices)
    return max(costs, key=lambda cost: (cost.usd, cost.tokens))


def _shown(model: str) -> str:
    return printable(model[:100]) or "(none)"
