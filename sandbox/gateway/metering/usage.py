"""Finds the usage that a model's reply reports, whole or streamed, as the reply passes."""

import json
import re
from dataclasses import dataclass
from typing import Any

from sandbox.gateway.metering.budget import Cost
from sandbox.gateway.services.model import Price

# A longer reply or event is passed on unread, and keeps its reservation.
MAX_READ = 32 * 1024 * 1024
_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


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


class UsageReader:
    """A filter on a reply's body. With `hide`, it removes the chunk that the gateway asked for."""

    def __init__(self, *, streamed: bool, hide: bool = False, has_output: bool = True) -> None:
        self._streamed, self._hide = streamed, hide
        self._reported: dict[str, Any] = {} if has_output else {"output_tokens": 0}
        self._held = bytearray()
        self._complete = False
        self._too_long = False

    @property
    def usage(self) -> Usage | None:
        """None until the reply is complete: a stream that was cut reports too little."""
        reported = self._reported
        input_ = _count(reported, "prompt_tokens", "input_tokens")
        output = _count(reported, "completion_tokens", "output_tokens")
        if not self._complete or self._too_long or input_ is None or output is None:
            return None
        details = reported.get("prompt_tokens_details") or reported.get("input_tokens_details")
        # OpenAI counts cached tokens inside the input, and Anthropic beside it.
        cached = min(_count(details, "cached_tokens") or 0, input_)
        written = min(_count(details, "cache_write_tokens") or 0, input_ - cached)
        # Some services count reasoning only in the total.
        output = max(output, (_count(reported, "total_tokens") or 0) - input_)
        return Usage(
            input_ - cached - written,
            output,
            cached or _count(reported, "cache_read_input_tokens") or 0,
            written or _count(reported, "cache_creation_input_tokens") or 0,
        )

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
        is_first = message.get("type") == "message_start"
        for holder in (message, message.get("message"), message.get("response")):
            if isinstance(holder, dict) and isinstance(usage := holder.get("usage"), dict):
                self._reported |= {
                    key: value
                    for key, value in usage.items()
                    # The first event's output count is only a start.
                    if value is not None and not (is_first and key == "output_tokens")
                }


def _parse(data: bytes) -> dict[str, Any]:
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return message if isinstance(message, dict) else {}


def _count(holder: Any, *keys: str) -> int | None:
    values = (holder.get(key) for key in keys) if isinstance(holder, dict) else ()
    return next((value for value in values if type(value) is int and 0 <= value < 10**12), None)
