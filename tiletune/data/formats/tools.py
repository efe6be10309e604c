"""Tool definitions and calls, from any dataset's spelling into the one that templates take."""

from typing import Any

from tiletune.data.conversation import RowProblem
from tiletune.data.formats.cells import LIST_OR_OBJECT, as_items, as_json, unpacked


def tool_definitions(cell: Any) -> str:
    """Tool definitions as JSON, or "" if a `tools` column holds something else, such as hammers."""
    tools = [unpacked(tool, LIST_OR_OBJECT) for tool in as_items(cell)]
    defined = [isinstance(tool, dict) and tool.keys() & {"name", "function"} for tool in tools]
    return as_json(tools) if any(defined) else ""


def tool_calls(cell: Any) -> list[dict[str, Any]]:
    calls = []
    for item in as_items(cell):
        call = unpacked(item, LIST_OR_OBJECT)
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise RowProblem(f"a tool call needs a name and arguments, but is {item!r:.60}")
        # OpenAI stores arguments as JSON text, which a template would quote a second time.
        stated = function.get("arguments") or function.get("parameters") or {}
        arguments = unpacked(stated, LIST_OR_OBJECT)
        if not isinstance(arguments, dict):
            raise RowProblem(f"a tool call's arguments should be an object, but is {stated!r:.60}")
        rest = call if function is not call else {"type": "function"}
        calls.append(rest | {"function": {"name": function["name"], "arguments": arguments}})
    return calls
