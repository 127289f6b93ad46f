"""Finds the usage that a model's reply reports, whole or streamed, as the reply passes."""

import json
import re
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, Literal, NamedTuple

from sandbox.gateway.metering.budget import Cost
from sandbox.gateway.services.model import Price

# A longer reply or event is passed on unread, and keeps its reservation.
MAX_READ = 32 * 1024 * 1024
_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_FAILURES = ("error", "response.failed")
_BEFORE_WORK = ("ping", "response.created", "response.queued", "response.in_progress")
# The iterations that the counts at the top of `usage` may repeat.
_SAMPLING = ("message", "fallback_message")


@dataclass(frozen=True)
class Usage:
    """`input` leaves out the tokens that were read from or written to a cache."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    def cost(self, price: Price, calls: int = 1) -> Cost:
        read = price.input if price.cache_read is None else price.cache_read
        # Anthropic's dearest cache costs twice the input price to write.
        write = 2 * price.input if price.cache_write is None else price.cache_write
        millionths = (
            self.input * price.input
            + self.output * price.output
            + self.cache_read * read
            + self.cache_write * write
        )
        tokens = self.input + self.output + self.cache_read + self.cache_write
        return Cost(calls, tokens, round(calls * price.call + millionths / 1e6, 12))


class Share(NamedTuple):
    """One model's part of a reply. `model` is None where the reply does not name it."""

    role: Literal["replying", "in_tools", "drawing"]
    model: str | None
    usage: Usage


class UsageReader:
    """A filter on a reply's body. With `hide`, it removes the chunk that the gateway asked for.

    `on_id` is told the reply's id before the child can know it.
    """

    def __init__(
        self,
        *,
        streamed: bool,
        hide: bool = False,
        has_output: bool = True,
        on_id: Callable[[str], None] | None = None,
    ) -> None:
        self._streamed, self._hide, self._on_id = streamed, hide, on_id
        self._reported: dict[str, Any] = {} if has_output else {"output_tokens": 0}
        self._images: list[Share] = []
        self._held = bytearray()
        self._complete = self._too_long = self._failed = self._worked = False
        self.reply_id: str | None = None
        self.model: str | None = None

    @property
    def failed_at_once(self) -> bool:
        """Whether it is a rejection that came under status 200, as it does in a stream."""
        return self._failed and not self._worked

    @property
    def shares(self) -> list[Share] | None:
        """None until the reply is complete: a stream that was cut reports too little."""
        top = _usage(self._reported)
        if not self._complete or self._too_long or top is None:
            return None
        shares, rest = [], astuple(top)
        for iteration in _objects(self._reported.get("iterations")):
            if (usage := _usage(iteration)) is None:
                return None
            kind = iteration.get("type")
            is_tool = kind not in (*_SAMPLING, "compaction")
            model = _text(iteration, "model")
            shares.append(Share("in_tools" if is_tool else "replying", model, usage))
            if kind in _SAMPLING:
                rest = tuple(max(a - b, 0) for a, b in zip(rest, astuple(usage), strict=True))
        if any(rest) or not shares:
            shares.append(Share("replying", None, Usage(*rest)))
        return shares + self._images

    def feed(self, data: bytes) -> bytes:
        if self._too_long:
            return data
        searched = max(len(self._held) - 3, 0)
        self._held += data
        passed = b"" if self._streamed else data
        start = 0
        for end in _END_OF_EVENT.finditer(self._held, searched) if self._streamed else ():
            passed += self._event(bytes(self._held[start : end.end()]))
            start = end.end()
        del self._held[:start]
        if len(self._held) > MAX_READ:
            passed += bytes(self._held) if self._streamed else b""
            self._held, self._too_long = bytearray(), True
        return passed

    def finish(self) -> bytes:
        self._complete = True
        if self._streamed:
            return self._event(bytes(self._held))
        self._note(_parse(bytes(self._held)))
        return b""

    def _event(self, event: bytes) -> bytes:
        lines = (line[5:] for line in event.splitlines() if line.startswith(b"data:"))
        data = b"\n".join(lines).strip()
        message = _parse(data)
        self._note(message)
        if data == b"[DONE]" or message.get("type") in _LAST_EVENTS:
            self._complete = True
        is_ours = self._hide and message.get("usage") and message.get("choices") == []
        return b"" if is_ours else event

    def _note(self, message: dict[str, Any]) -> None:
        kind = message.get("type")
        if kind in _FAILURES or (message.get("error") and not message.get("output")):
            self._failed = True
        elif message and kind not in _BEFORE_WORK:
            self._worked = True
        for reply in _objects([message, message.get("message"), message.get("response")]):
            self.model = _text(reply, "model") or self.model
            if self.reply_id is None and (reply_id := _text(reply, "id")):
                self.reply_id = reply_id
                if self._on_id:
                    self._on_id(reply_id)
            usage = reply.get("usage")
            if isinstance(usage, dict) and reply.get("status") not in ("queued", "in_progress"):
                self._images = _images(reply) or self._images
                self._reported |= {
                    key: value
                    for key, value in usage.items()
                    # The first event's output count is only a start.
                    if value is not None and (kind, key) != ("message_start", "output_tokens")
                }


def _usage(reported: Any) -> Usage | None:
    input_ = _count(reported, "prompt_tokens", "input_tokens")
    output = _count(reported, "completion_tokens", "output_tokens")
    if input_ is None or output is None:
        return None
    details = reported.get("prompt_tokens_details") or reported.get("input_tokens_details")
    # OpenAI counts cached tokens inside the input, and Anthropic beside it.
    cached = min(_count(details, "cached_tokens") or _count(reported, "cached_tokens") or 0, input_)
    written = min(_count(details, "cache_write_tokens") or 0, input_ - cached)
    # Some services count reasoning only in the total.
    output = max(output, (_count(reported, "total_tokens") or 0) - input_)
    return Usage(
        input_ - cached - written,
        output,
        cached or _count(reported, "cache_read_input_tokens") or 0,
        written or _count(reported, "cache_creation_input_tokens") or 0,
    )


def _images(reply: dict[str, Any]) -> list[Share]:
    """OpenAI reports what its image tool used apart from `usage`."""
    reports = [tools.get("image_gen") for tools in _objects([reply.get("tool_usage")])]
    reports += [item.get("svg_usage") for item in _objects(reply.get("output"))]
    return [
        Share("drawing", _text(report, "model"), usage)
        for report in _objects(reports)
        if (usage := _usage(report)) and usage != Usage()
    ]


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _text(holder: dict[str, Any], key: str) -> str | None:
    value = holder.get(key)
    return value if isinstance(value, str) and 0 < len(value) <= 1000 else None


def _parse(data: bytes) -> dict[str, Any]:
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return message if isinstance(message, dict) else {}


def _count(holder: Any, *keys: str) -> int | None:
    values = (holder.get(key) for key in keys) if isinstance(holder, dict) else ()
    return next((value for value in values if type(value) is int and 0 <= value < 10**12), None)
