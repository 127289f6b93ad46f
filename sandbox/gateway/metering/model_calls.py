"""Reads a request to a model: which models, whether it has tools, and the most that it can use."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sandbox.gateway.problems import Problem
from sandbox.gateway.services.model import Service

MAX_DEPTH = 200
# A token is at least one byte, so a request's size bounds its text. These cover what it does not.
_TOOL_PROMPT_TOKENS = 1000
_ATTACHMENT_TOKENS = 5000

_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_HOSTED_TOOLS = ("mcp_servers", "web_search_options", "plugins", "container")
_TOOL_FIELDS = ("tools", "functions", *_HOSTED_TOOLS)
_STORED_INPUT = ("previous_response_id", "conversation", "thread", *_HOSTED_TOOLS)
_JUDGED = {"model", "models", "fallbacks", "n", "best_of", "stream", "stream_options", "prompt"}
_JUDGED |= {*_LENGTH_FIELDS, *_TOOL_FIELDS, *_STORED_INPUT}
_ATTACHMENTS = ("image", "image_url", "input_image", "input_audio")
_DOCUMENTS = ("document", "file", "input_file", "item_reference")
# The end of the path, and the API that it is. The first match counts.
_APIS = (
    ("/chat/completions", "chat"),
    ("/completions", "completions"),
    ("/responses", "responses"),
    ("/embeddings", "embeddings"),
    ("/messages", "messages"),
    ("/messages/count_tokens", "count"),
    ("/responses/input_tokens", "count"),
)


def api_of(path: str) -> str | None:
    """The API at this path, if the gateway knows how to bound it."""
    return next((api for ending, api in _APIS if path.rstrip("/").endswith(ending)), None)


@dataclass(frozen=True)
class ModelCall:
    api: str | None
    body: dict[str, Any]
    size: int
    service: Service

    @property
    def models(self) -> list[str]:
        """The model, and the fallbacks that the service may use in its place."""
        named = [self.body.get("model")]
        for key in ("models", "fallbacks"):
            more = self.body.get(key) or []
            for entry in more if isinstance(more, list) else [more]:
                if isinstance(entry, dict) and list(entry) != ["model"]:
                    raise Problem(400, f"an entry of `{key}` may only name a `model`")
                named.append(entry["model"] if isinstance(entry, dict) else entry)
        return [str(model) for model in named if model is not None] or [""]

    @property
    def has_tools(self) -> bool:
        is_online = any(model.endswith(":online") for model in self.models)
        return is_online or any(self.body.get(key) not in (None, []) for key in _TOOL_FIELDS)

    @property
    def writes_cache(self) -> bool:
        return any("cache_control" in part for part in _objects(self.body))

    @property
    def input_tokens(self) -> int:
        if self._reads_elsewhere():
            return max(self.size, self.service.context_tokens)
        attachments = sum(part.get("type") in _ATTACHMENTS for part in _objects(self.body))
        return self.size + attachments * _ATTACHMENT_TOKENS + self.has_tools * _TOOL_PROMPT_TOKENS

    @property
    def replies(self) -> int:
        prompts = self.body.get("prompt") if self.api == "completions" else None
        batch = len(prompts) if isinstance(prompts, list) and prompts else 1
        return max(self._number("n") or 1, self._number("best_of") or 1) * batch

    @property
    def reply_range(self) -> tuple[int, int]:
        """The shortest reply that the API accepts as a bound, and the longest that is asked for."""
        if self.api in (None, "embeddings"):
            return 0, 0
        stated = [number for key in _LENGTH_FIELDS if (number := self._number(key)) is not None]
        most = max(stated, default=self.service.reply_tokens)
        least = 16 if self.api == "responses" else 1
        thinking = self.body.get("thinking")
        if isinstance(thinking, dict) and type(thinking.get("budget_tokens")) is int:
            least = max(least, thinking["budget_tokens"] + 1)
        return min(least, most), most

    @property
    def lacks_stream_usage(self) -> bool:
        """Whether this is a stream that reports its usage only if the gateway asks for that."""
        options = self.body.get("stream_options")
        asked = isinstance(options, dict) and options.get("include_usage") is True
        return self.api in ("chat", "completions") and self.body.get("stream") is True and not asked

    def encoded(self, reply_tokens: int | None) -> bytes:
        """The body to send: written afresh, so that the service reads what was judged."""
        body = dict(self.body)
        if reply_tokens:
            field = self._length_field()
            body |= {key: reply_tokens for key in _LENGTH_FIELDS if key in body or key == field}
            if field == "max_completion_tokens":
                body.pop("max_tokens", None)
        if self.lacks_stream_usage:
            options = body.get("stream_options")
            kept = options if isinstance(options, dict) else {}
            body["stream_options"] = kept | {"include_usage": True}
        return json.dumps(body, separators=(",", ":")).encode()

    def _length_field(self) -> str:
        if self.api != "chat":
            return "max_output_tokens" if self.api == "responses" else "max_tokens"
        # OpenAI's reasoning models refuse the old name, and Ollama documents only that one.
        is_openai = self.service.origin.host == "api.openai.com"
        return self.service.length_field or ("max_completion_tokens" if is_openai else "max_tokens")

    def _number(self, key: str) -> int | None:
        value = self.body.get(key)
        if value is None:
            return None
        if type(value) not in (int, float) or not 0 < value <= 10**12 or value % 1:
            raise Problem(400, f"`{key}` must be a whole number above zero")
        return int(value)

    def _reads_elsewhere(self) -> bool:
        """Whether the model will read more than the request holds."""
        body = self.body
        if any(body.get(key) for key in _STORED_INPUT) or isinstance(body.get("prompt"), dict):
            return True
        tools = body.get("tools")
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type") not in (None, "function", "custom"):
                return True
        parts = _objects([body.get("messages"), body.get("input")])
        return any(part.get("type") in _DOCUMENTS for part in parts)


def read_call(api: str | None, raw: bytes, service: Service) -> ModelCall:
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise Problem(400, "a request to a model must be one uncompressed JSON object")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        level = [child for parent in level for child in _containers(parent)]
    if level:
        raise Problem(400, f"the request is nested deeper than the limit of {MAX_DEPTH} levels")
    for key in body:
        # Some servers match keys in any case, and would obey one that was not judged here.
        if key not in _JUDGED and key.casefold() in _JUDGED:
            raise Problem(400, f"write the key {key!a} as {key.casefold()!a}")
    return ModelCall(api, body, len(raw), service)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
        pending += _containers(value)


def _containers(value: dict[str, Any] | list[Any]) -> list[Any]:
    children = value.values() if isinstance(value, dict) else value
    return [child for child in children if isinstance(child, dict | list)]
