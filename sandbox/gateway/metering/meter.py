"""Holds a service's calls to the run's models, altitude and budget."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sandbox.base.globs import matches_stars
from sandbox.errors import SandboxError
from sandbox.gateway.ledger import Ledger
from sandbox.gateway.metering.budget import Bill, Budget, Cost, Exhausted
from sandbox.gateway.metering.model_calls import ModelCall, Models
from sandbox.gateway.metering.pricing import FREE, bill_for, dearest, shown
from sandbox.gateway.metering.usage import Usage, UsageReader
from sandbox.gateway.problems import Problem
from sandbox.gateway.services.model import Price, Service
from sandbox.grant.model import Grant
from sandbox.grant.primitives import BUDGET

# Payment Required. The SDKs retry 408, 409, 429 and 5xx.
EXHAUSTED = 402
# How long a call waits for others to hand back what they reserved.
QUEUE_SECONDS = 300.0
# Calls whose usage may still be learned by retrieving their reply.
MAX_UNREPORTED = 10_000
_UNNAMED = "the request, and in its image tool if it has one"
_TOO_MANY_REQUESTS = 429
# Not among them: timeouts and a proxy's errors, behind which the work may have been done.
_REJECTIONS = {*range(400, 499), 501, 503, 529} - {408}
# The vendors bill for none of these. Another service may have acted before it answered so.
_MODEL_REJECTIONS = _REJECTIONS | {*range(300, 400), 500}


@dataclass
class Charge:
    """A call's reservation. Whoever forwards the call fills in `sent`, `status` and `reader`.

    Without `is_reserved` it is only counted. `acts` says that it runs under a primitive other than
    the budget's, and `revises` names the earlier reply that it retrieves.
    """

    reserved: Cost
    is_reserved: bool = True
    acts: bool = False
    models: Models | None = None
    reply_tokens: int | None = None
    revises: str | None = None
    sent: bool = False
    status: int | None = None
    reader: UsageReader | None = None

    @property
    def has_usage(self) -> bool:
        return bool(self.models or self.revises)

    @property
    def without_usage(self) -> Cost:
        """What it costs if its reply reports nothing."""
        if not self.sent or self.status == _TOO_MANY_REQUESTS:
            return Cost()
        if self.models and self.reader and self.reader.failed_at_once:
            return Cost()
        if self.status in (_MODEL_REJECTIONS if self.models else _REJECTIONS):
            # `limits.calls` also bounds the attempts to read or send.
            return Cost(calls=int(self.acts))
        return self.reserved


class Meter:
    def __init__(
        self, name: str, service: Service, grant: Grant, budget: Budget, ledger: Ledger
    ) -> None:
        self._name, self._service = name, service
        self._grant, self._budget, self._ledger = grant, budget, ledger
        self._unreported: dict[str, tuple[Models, Bill]] = {}

    def check(self, call: ModelCall) -> None:
        for model in call.named_models:
            for allowed, where in (
                (self._service.models, "the service's `models` in the policy"),
                (self._grant.models, "the packet's `models`"),
            ):
                if allowed is not None and not any(matches_stars(m, model) for m in allowed):
                    hint = f"add it to {where}" if model else f"name one of {where} in {_UNNAMED}"
                    raise self._deny(f"model {shown(model)}", hint)
        if self._grant.altitude == "A1" and call.has_tools:
            raise self._deny("tools", 'a call at A1 may carry no tools; declare "altitude": "A2"')

    def check_opaque(self, request: str) -> None:
        """A request of an unknown shape may hide models and tools, and has no known bound."""
        chooses_models = self._grant.models is not None or self._service.models is not None
        is_bounded = self._budget.bounds_tokens or self._grant.limits.reply_tokens
        if is_bounded or chooses_models or self._grant.altitude == "A1":
            raise self._deny(
                request,
                "the gateway cannot meter this API; it passes only above A1, "
                "with no `models` and no limit on tokens or dollars",
            )

    async def reserve_request(self, primitive: str, abandoned: Callable[[], bool]) -> Charge:
        """For a request that is no call to a model. Only one that spends needs a price."""
        if not self._service.serves_models and (primitive == BUDGET or self._service.price("")):
            return await self.reserve_call(primitive, abandoned)
        return self._count(1)

    async def reserve_call(self, primitive: str, abandoned: Callable[[], bool]) -> Charge:
        """For a request that has no tokens to count."""
        cost = Usage().cost(self._price(None))
        with self._or_exhausted():
            await self._reserve(abandoned, cost, Cost(), 0, 0)
        return Charge(cost, acts=primitive != BUDGET)

    async def reserve(self, call: ModelCall, abandoned: Callable[[], bool]) -> Charge:
        prices = [self._price(model) for model in call.models.billed]
        # OpenAI's models that charge for writing a cache write one unasked.
        unasked = call.api != "messages" and any(price.cache_write for price in prices)
        tokens = call.input_tokens
        inputs = [Usage(input=tokens), Usage(cache_write=tokens * (unasked or call.writes_cache))]
        request, per_token = dearest(inputs, prices), dearest([Usage(0, call.replies)], prices, 0)
        least, most = call.reply_range
        if longest := self._grant.limits.reply_tokens:
            if least > longest:
                raise self._deny("reply", f"it needs {least} tokens, above its limit of {longest}")
            most = min(most, longest)
        with self._or_exhausted():
            for model in call.models.billed:
                self._budget.check_model(model)
            length = await self._reserve(abandoned, request, per_token, least, most)
        bound = length if self._budget.bounds_tokens or longest else None
        return Charge(request.plus(per_token, length), models=call.models, reply_tokens=bound)

    def retrieve(self, primitive: str, reply_id: str) -> Charge:
        """For a look at the run's own reply. One made in the background reports its usage here."""
        charge = self._count(int(primitive != BUDGET))
        charge.revises = reply_id if reply_id in self._unreported else None
        return charge

    def settle(self, charge: Charge) -> None:
        reader, cost = charge.reader, charge.without_usage
        shares = reader.shares if reader else None
        if not charge.is_reserved:
            if charge.reserved.calls and not cost.calls:
                self._budget.count_calls(-1)
            if reader and shares and (earlier := self._unreported.pop(charge.revises or "", None)):
                models, booked = earlier
                self._budget.revise(booked, bill_for(shares, reader.model, models, self._service))
            return
        bill = Bill(cost)
        if charge.models and reader and shares:
            bill = bill_for(shares, reader.model, charge.models, self._service)
        elif charge.models and cost.calls:
            bill = Bill(cost, {shown(charge.models.replying[0]): cost})
            if reader and reader.reply_id and len(self._unreported) < MAX_UNREPORTED:
                self._unreported[reader.reply_id] = charge.models, bill
        self._budget.settle(charge.reserved, bill)

    def _count(self, calls: int) -> Charge:
        if calls:
            with self._or_exhausted():
                self._budget.count_calls(calls)
        return Charge(Cost(calls), is_reserved=False, acts=True)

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

    def _price(self, model: str | None) -> Price:
        price = self._service.price(model or "")
        if price is None and self._budget.needs_prices:
            fix = "add it to the service's `prices`" if model != "" else f"name one in {_UNNAMED}"
            raise self._deny(
                "call" if model is None else f"model {shown(model)}",
                f"dollars are limited and this has no price; {fix}",
            )
        return price or FREE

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
