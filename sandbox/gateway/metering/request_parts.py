"""What the parts of a request to a model mean: tools, the models in them, and attachments.

Tools may arrive anywhere in a conversation, so parts are known by their keys and not their place.
"""

import re
from collections.abc import Iterator
from typing import Any

Part = dict[str, Any]

# The name of a model that the request leaves to the service.
UNNAMED = ""

# The caller's own data, and references to tools: `model` or `tools` in them adds nothing.
_FREE_FORM = (
    "annotations", "arguments", "attributes", "client_metadata", "env", "headers",
    "input_examples", "input_schema", "metadata", "output_schema", "schema", "tool_choice",
)  # fmt: skip
_CALLERS_TOOLS = ("", "function", "custom", "namespace")
# Tools that the vendor defines and the caller runs, with the tokens that their definitions take.
_CLIENT_TOOLS = {
    "apply_patch": 2000,
    "bash": 2000,
    "browser_toolset": 10_000,
    "computer": 2000,
    "computer_toolset": 10_000,
    "computer_use_preview": 2000,
    "local_shell": 2000,
    "memory": 2000,
    "shell": 2000,
    "text_editor": 2000,
    "tool_search": 2000,
    "video_read": 2000,
    "wait": 2000,
}
_ATTACHMENTS = ("image", "image_url", "input_image", "input_audio", "computer_screenshot")
_CACHE_KEYS = ("cache_control", "caching", "prompt_cache_breakpoint", "prompt_cache_options")


def parts_of(value: Any) -> Iterator[Part]:
    """Every object in `value` that the service interprets."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict):
            yield value
            pending += [
                child
                for key, child in value.items()
                if isinstance(child, dict | list) and not _is_free_form(value, key)
            ]


def kind_of(part: Any) -> str:
    """Its `type`, without the date that versions it."""
    kind = part.get("type") if isinstance(part, dict) else None
    return re.sub(r"_\d{8}$", "", kind) if isinstance(kind, str) else ""


def adds_tools(part: Part) -> bool:
    return kind_of(part) == "tool_addition" or any(_values(part, "tools"))


def tools_in(part: Part) -> list[Part]:
    """The tools that this part itself defines."""
    listed = (tool for tools in _values(part, "tools") if isinstance(tools, list) for tool in tools)
    return [tool for tool in (*listed, *_values(part, "definition")) if isinstance(tool, dict)]


def models_in(tool: Part) -> list[str]:
    named = [str(model) for part in parts_of(tool) for model in _values(part, "model")]
    return [image_model(tool), *named] if draws(tool) else named


def draws(tool: Part) -> bool:
    return kind_of(tool) == "image_generation"


def image_model(tool: Part) -> str:
    return str(tool.get("model") or UNNAMED)


def is_hosted(tool: Part) -> bool:
    """Whether the service runs it, and feeds the model what it finds. An unknown tool is."""
    kind = kind_of(tool)
    if kind == "shell":
        return kind_of(tool.get("environment")) not in ("", "local")
    if kind in ("tool_search", "video_read"):
        return tool.get("execution") != "client"
    return kind not in _CALLERS_TOOLS and kind not in _CLIENT_TOOLS


def definition_tokens(tool: Part) -> int:
    """Those that the service adds to the request."""
    return _CLIENT_TOOLS.get(kind_of(tool), 0)


def is_attachment(part: Part) -> bool:
    return kind_of(part) in _ATTACHMENTS


def writes_cache(part: Part) -> bool:
    return any(part.get(key) for key in _CACHE_KEYS)


def outgrows_request(part: Part) -> bool:
    """Whether it can hold more tokens than bytes: it is stored elsewhere, or is compressed."""
    match kind_of(part):
        case "document":
            return kind_of(part.get("source")) not in ("text", "content")
        case "file" if "file_id" in part:
            return False  # The source of an image or a document, which is judged as that.
        case "file" | "input_file":
            file = part.get("file", part)
            data = file.get("file_data") if isinstance(file, dict) else None
            return not (isinstance(data, str) and data.startswith("data:text/"))
        case "input_audio":
            return bool(part.get("file_id"))
        case kind:
            return kind == "item_reference"


def _is_free_form(part: Part, key: str) -> bool:
    if key == "parameters":
        # A router's own tools keep their settings here, a model among them.
        return not is_hosted(part)
    return key in _FREE_FORM or (key == "input" and kind_of(part).endswith("tool_use"))


def _values(part: Part, name: str) -> list[Any]:
    # Some servers match keys in any case.
    return [value for key, value in part.items() if key.casefold() == name and value is not None]
