"""Reads a request to a model: which models, whether it has tools, and the most that it can use."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sandbox.gateway.metering import request_parts as parts
from sandbox.gateway.metering.request_parts import UNNAMED, Part, kind_of
from sandbox.gateway.problems import Problem
from sandbox.gateway.services.model import Service

MAX_DEPTH = 200
# A token is at least one byte, so a request's size bounds its text. These cover what it does not.
_TOOL_PROMPT_TOKENS = 1000
_ATTACHMENT_TOKENS = 5000

_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_HOSTED_TOOLS = ("mcp_servers", "web_search_options", "plugins", "container")
_STORED_INPUT = ("previous_response_id", "conversation")
_FALLBACK_FIELDS = ("model", "max_tokens", "thinking", "output_config", "speed")
_JUDGED = {"model", "models", "fallbacks", "moderation", "tools", "functions", "multi_agent"}
_JUDGED |= {"n", "best_of", "stream", "stream_options", "prompt", "thread", "resumption"}
_JUDGED |= {*_LENGTH_FIELDS, *_HOSTED_TOOLS, *_STORED_INPUT}
# The end of the path, and the API that it is. The first match counts.
_APIS = (
    ("/chat/completions", "chat"),
    ("/completions", "completions"),
    ("/responses", "responses"),
    ("/responses/compact", "unbounded"),
    ("/decisions", "unbounded"),
    ("/embeddings", "embeddings"),
    ("/messages", "messages"),
    ("/messages/count_tokens", "count"),
    ("/responses/input_tokens", "count"),
)
# The shortest bound on a reply. Elsewhere 0 asks for none; here it may be read as "no bound".
_SHORTEST = {"chat": 1, "responses": 16}


class Models(NamedTuple):
    """Those that a call may be billed for.

    `replying` is the model and its fallbacks. `drawing` is those `in_tools` that make images.
    """

    replying: list[str]
    in_tools: list[str]
    drawing: list[str]

    @property
    def billed(self) -> list[str]:
        return self.replying + self.in_tools


def api_of(path: str) -> str | None:
    """The API at this path, if the gateway knows how to bound it."""
    return next((api for ending, api in _APIS if path.rstrip("/").endswith(ending)), None)


@dataclass(frozen=True)
class ModelCall:
    api: str | None
    body: dict[str, Any]
    size: int
    service: Service

    @cached_property
    def models(self) -> Models:
        attempts = [self.body, *self._entries("models"), *self._entries("fallbacks")]
        replying = [str(each["model"]) for each in attempts if each.get("model") is not None]
        in_tools = [model for tool in self._tools for model in parts.models_in(tool)]
        drawing = [parts.image_model(tool) for tool in self._tools if parts.draws(tool)]
        roles = (replying or [UNNAMED], in_tools, drawing)
        return Models(*(list(dict.fromkeys(names)) for names in roles))

    @property
    def named_models(self) -> list[str]:
        """The billed ones, and the one that moderates, which reports no tokens."""
        moderator = _field(self.body, "moderation", "model")
        return self.models.billed + ([str(moderator)] if moderator else [])

    @cached_property
    def has_tools(self) -> bool:
        has_functions = bool(self.body.get("functions"))
        return has_functions or self._hosts_tools or any(map(parts.adds_tools, self._parts))

    @property
    def writes_cache(self) -> bool:
        return any(map(parts.writes_cache, self._parts))

    @property
    def input_tokens(self) -> int:
        if self._hosts_tools or self._reads_elsewhere():
            return max(self.size, self.service.context_tokens)
        tokens = self.size + sum(map(parts.is_attachment, self._parts)) * _ATTACHMENT_TOKENS
        tokens += self.has_tools * _TOOL_PROMPT_TOKENS
        tokens += sum(map(parts.definition_tokens, self._tools))
        managing = parts.parts_of(self.body.get("context_management"))
        compacts = any(kind_of(part) in ("compact", "compaction") for part in managing)
        # Each attempt reads it, and so does a compaction before them.
        return tokens * (len(self._attempts) + compacts)

    @property
    def replies(self) -> int:
        prompts = self.body.get("prompt") if self.api == "completions" else None
        batch = len(prompts) if isinstance(prompts, list) and prompts else 1
        choices = max(_number(self.body, key, least=1) or 1 for key in ("n", "best_of"))
        return choices * batch * len(self._attempts)

    @property
    def reply_range(self) -> tuple[int, int]:
        """The shortest reply that the API accepts as a bound, and the longest that is asked for."""
        if self.api in (None, "embeddings"):
            return 0, 0
        if self.api == "unbounded":
            return self.service.reply_tokens, self.service.reply_tokens
        most = max(map(self._longest, self._attempts))
        thinking = (_field(each, "thinking", "budget_tokens") for each in self._attempts)
        least = max((tokens + 1 for tokens in thinking if type(tokens) is int), default=1)
        return min(max(least, _SHORTEST.get(str(self.api), 1)), most), most

    @property
    def lacks_stream_usage(self) -> bool:
        """Whether this is a stream that reports its usage only if the gateway asks for that."""
        options = self.body.get("stream_options")
        asked = isinstance(options, dict) and options.get("include_usage") is True
        return self.api in ("chat", "completions") and self.body.get("stream") is True and not asked

    def encoded(self, reply_tokens: int | None) -> bytes:
        """The body to send: written afresh, so that the service reads what was judged."""
        body = dict(self.body)
        if reply_tokens and self.api != "unbounded":
            field, length = self._length_field(), min(reply_tokens, self._longest(self.body))
            body |= {key: length for key in _LENGTH_FIELDS if key in body or key == field}
            if field == "max_completion_tokens":
                body.pop("max_tokens", None)
            if any("max_tokens" in fallback for fallback in self._attempts[1:]):
                body["fallbacks"] = [
                    fallback | {"max_tokens": min(reply_tokens, self._longest(fallback))}
                    for fallback in self._attempts[1:]
                ]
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

    @cached_property
    def _parts(self) -> list[Part]:
        return list(parts.parts_of(self.body))

    @cached_property
    def _tools(self) -> list[Part]:
        return [tool for part in self._parts for tool in parts.tools_in(part)]

    @cached_property
    def _attempts(self) -> list[Part]:
        """The request and each of its `fallbacks`: an attempt that declines may be billed too."""
        return [self.body, *self._entries("fallbacks")]

    def _entries(self, key: str) -> list[Part]:
        given = self.body.get(key) or []
        listed = given if isinstance(given, list) else [given]
        entries = [entry if isinstance(entry, dict) else {"model": entry} for entry in listed]
        allowed = _FALLBACK_FIELDS if key == "fallbacks" else ("model",)
        if any(field not in allowed for entry in entries for field in entry):
            raise Problem(400, f"an entry of `{key}` may only have {', '.join(allowed)}")
        return entries

    def _longest(self, attempt: Part) -> int:
        for holder in (attempt, self.body):
            lengths = (_number(holder, key, least=0) for key in _LENGTH_FIELDS)
            if stated := [length for length in lengths if length is not None]:
                return max(stated) or _SHORTEST.get(str(self.api), 0)
        return self.service.reply_tokens

    @cached_property
    def _hosts_tools(self) -> bool:
        body = self.body
        return (
            any(body.get(key) not in (None, []) for key in _HOSTED_TOOLS)
            or any(model.endswith(":online") for model in self.models.replying)
            or bool(_field(body, "multi_agent", "enabled"))
            # A stored prompt brings its own tools.
            or isinstance(body.get("prompt"), dict)
            or any(map(parts.is_hosted, self._tools))
        )

    def _reads_elsewhere(self) -> bool:
        """Whether the model will read more than the request holds."""
        body = self.body
        items = body["input"] if isinstance(body.get("input"), list) else ()
        return (
            any(body.get(key) for key in _STORED_INPUT)
            or (bool(body.get("thread")) and kind_of(body["thread"]) != "create")
            or bool(_field(body, "resumption", "token"))
            # A reference to a stored item may leave out its type.
            or any(_field(item, "id") and not (kind_of(item) or "role" in item) for item in items)
            or any(map(parts.outgrows_request, self._parts))
        )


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


def _field(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _number(holder: Part, key: str, *, least: int) -> int | None:
    value = holder.get(key)
    if value is None:
        return None
    if type(value) not in (int, float) or not least <= value <= 10**12 or value % 1:
        raise Problem(400, f"`{key}` must be a whole number, {least} or more")
    return int(value)


def _containers(value: dict[str, Any] | list[Any]) -> list[Any]:
    children = value.values() if isinstance(value, dict) else value
    return [child for child in children if isinstance(child, dict | list)]
