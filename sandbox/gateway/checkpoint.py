"""Where each connection and service call meets its run's live grant, and may wait for a person."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from sandbox.errors import SandboxError
from sandbox.gateway.ledger import Ledger
from sandbox.gateway.live_grant import Closure, LiveGrant, Passage, Use
from sandbox.gateway.problems import Problem
from sandbox.gateway.transport.links import Abandoned, Link

OUTSIDE_GRANT = "it is outside the run's grant"
_LOOK_SECONDS = 0.05


class Declined(SandboxError):
    """The answer was no, or there was none in time."""


class Question(NamedTuple):
    """`shown` is the very connection or call, and `reasons` say why it cannot simply pass."""

    use: Use
    shown: str
    reasons: tuple[str, ...]


class Waiting(Protocol):
    def take(self) -> bool | None:
        """None while it waits, and False if another took an answer for once. Raises Declined."""


class Asker(Protocol):
    def may_ask_for(self, use: Use) -> bool:
        """Whether something outside the grant is inside the ceiling."""

    def is_settled(self, use: Use, reason: str) -> bool:
        """Whether an answer for the rest of the run has set this reason aside."""

    def put(self, question: Question) -> Waiting:
        """Files it, unless the same one waits already. Raises Declined."""


class Checkpoint:
    """It belongs to the gateway's loop. What a task has entered stays cuttable until it ends or
    calls `leave`; a cut cancels the task. `links` has the child's end of each connection.
    """

    def __init__(
        self,
        live: LiveGrant,
        asker: Asker | None,
        ledger: Ledger,
        links: Mapping[asyncio.Task[None], Link],
    ) -> None:
        self._live, self._asker, self._ledger, self._links = live, asker, ledger, links
        self._passages: dict[asyncio.Task[Any], Passage] = {}

    def is_closed(self, primitive: str, instance: str) -> bool:
        """Whether it is gone for good, so that not even an answer can let it through."""
        return any(not closure.asks for closure in self._live.closures(Use(primitive, instance)))

    def is_open(self, primitive: str, instance: str) -> bool:
        """Whether it would pass without a question."""
        return not self._live.closures(Use(primitive, instance))

    async def enter(
        self, instance: str, shown: str, permitting: Sequence[str], held: Sequence[str]
    ) -> list[str]:
        """The primitives under which it passes: some of `held`, or one that a person allowed.

        `permitting` are all that would allow it, held or not. The list is empty if none is held
        and none can be asked for, and the caller then denies it. Raises Problem, with a denial.
        """
        asker, answered = self._asker, set[tuple[Use, str]]()
        wanted = [Use(primitive, instance) for primitive in held or permitting]
        wanted = [use for use in wanted if held or (asker and asker.may_ask_for(use))]
        if not wanted:
            return []
        while True:
            with self._live.lock:
                questions = self._questions(wanted, shown, bool(held), answered)
                if passing := [question.use for question in questions if not question.reasons]:
                    self._live.enter(passage := self._passage(), passing)
                    break
            if await self._ask(question := questions[0], bool(held)):
                answered.update((question.use, reason) for reason in question.reasons)
        await self._before_reading([Use(each, instance) for each in permitting], passage)
        return [use.primitive for use in passing]

    async def leads_to(self, primitive: str, addresses: Iterable[str], shown: str) -> None:
        """Holds the addresses of an entered name to what is closed, so that no alias passes."""
        uses = [Use(primitive, address, is_address=True) for address in addresses]
        with self._live.lock:
            passage = self._passage()
            judged = [closure for use in passage.uses for closure in self._live.closures(use)]
            for closure in (closure for use in uses for closure in self._live.closures(use)):
                if closure not in judged:
                    raise self._ledger.deny(primitive, shown, hint=closure.why)
            self._live.enter(passage, uses)
        await self._before_reading(uses, passage)

    def leave(self) -> None:
        """For a connection that stays open after its request."""
        if (task := asyncio.current_task()) in self._passages:
            task.remove_done_callback(self._forget)
            self._forget(task)

    async def _before_reading(self, uses: list[Use], passage: Passage) -> None:
        """Nothing is read until every connection that could carry it out has ended."""
        if sum(self._live.note_read(use, passage) for use in uses):
            while self._live.is_cutting:
                await asyncio.sleep(0.001)

    def _questions(
        self, wanted: list[Use], shown: str, is_held: bool, answered: set[tuple[Use, str]]
    ) -> list[Question]:
        """One for each use that is not closed for good. One without reasons may pass."""
        asker, questions, refusals = self._asker, [], []
        for use in wanted:
            closures = self._live.closures(use)
            if final := [closure.why for closure in closures if not (closure.asks and asker)]:
                refusals += final
                continue
            reasons = [OUTSIDE_GRANT] * (not is_held) + [closure.why for closure in closures]
            unanswered = (why for why in reasons if (use, why) not in answered)
            left = tuple(why for why in unanswered if not (asker and asker.is_settled(use, why)))
            questions.append(Question(use, shown, left))
        if not questions:
            raise self._ledger.deny(wanted[0].primitive, shown, hint=refusals[0])
        return questions

    async def _ask(self, question: Question, is_held: bool) -> bool:
        assert self._asker
        use, link = question.use, self._links.get(_task())
        try:
            waiting = self._asker.put(question)
            while (is_allowed := waiting.take()) is None:
                await asyncio.sleep(_LOOK_SECONDS)
                if self.is_closed(use.primitive, use.instance):
                    return False
                if link and link.has_left():
                    self._deny(question, is_held, "the program gave up before there was an answer")
                    raise Abandoned
        except SandboxError as error:
            raise self._deny(question, is_held, str(error)) from None
        except asyncio.CancelledError:
            self._deny(question, is_held, "the run ended before there was an answer")
            raise
        return is_allowed

    def _deny(self, question: Question, is_held: bool, why: str) -> Problem:
        primitive, instance, _ = question.use
        hint = "; ".join([*(one for one in question.reasons if one != OUTSIDE_GRANT), why])
        fix = None if is_held else {primitive: [instance]}
        return self._ledger.deny(primitive, question.shown, fix=fix, hint=hint)

    def _passage(self) -> Passage:
        if (task := _task()) not in self._passages:

            def cut(use: Use, closure: Closure) -> None:
                task.get_loop().call_soon_threadsafe(partial(self._cut, task, own, use, closure))

            own = self._passages[task] = Passage(cut)
            task.add_done_callback(self._forget)
        return self._passages[task]

    def _cut(self, task: asyncio.Task[Any], passage: Passage, use: Use, closure: Closure) -> None:
        if self._passages.get(task) is passage and task.cancel():
            self._ledger.deny(use.primitive, use.instance, hint=closure.why)
            if link := self._links.get(task):
                link.reset()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._live.leave(self._passages.pop(task))


def _task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task
