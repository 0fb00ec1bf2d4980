"""Puts the messages of OpenAI's, ShareGPT's and LLaMA-Factory's formats into the form that chat templates take."""

import re
from typing import Any

from data_tools.common.errors import Unusable
from data_tools.inputs.values import Values, as_json, as_text, is_blank, text_of

Turn = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking", "tool_plan")  # what the templates of various makers call it
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # whose text is the call, as JSON
_TEXT_PARTS = ("text", "input_text", "output_text")
_THOUGHT_THEN_CALL = re.compile(r"\s*(<think>.*</think>\s*)?(?:<tool_call>)?(.*?)(?:</tool_call>\s*)?", re.DOTALL)


def is_false(label: Any) -> bool:
    return str(label).strip().lower() in ("false", "0", "0.0")


def is_message(value: Any) -> bool:
    """Whether it has a speaker that chats have, and something that is said."""
    if not isinstance(value, dict) or not value.keys() & {"content", "value", "tool_calls", "function_call"}:
        return False
    role = str(value.get("from") or value.get("role")).strip().lower()
    return role in ("system", "user", "assistant", "tool", *_ROLES, *_CALLING_ROLES)


def read_messages(name: str, given: Any) -> list[tuple[Turn, bool]]:
    """Each message of a field, and whether it is to be learned."""
    turns = as_json(name, given, "list of messages")
    turns = [turns] if isinstance(turns, dict) and turns.keys() & {"role", "from"} else turns
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Unusable(f"'{name}' is not a list of messages", 'Write it as [{"role": "user", "content": "..."}, ...]')
    return list(map(_message, turns))


def read_tools(given: Any, are_bare: bool) -> list[Any]:
    """The tools as chat templates take them. With `are_bare`, a function that lacks its wrapper gets one."""
    tools = as_json("tools", given, "list of tools")
    tools = [tools] if isinstance(tools, dict) else tools or []
    if isinstance(tools, list):
        tools = [as_json("tools", tool, "description of a tool") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise Unusable("'tools' is not a list of tools", 'Write it as [{"type": "function", "function": {...}}, ...]')
    return [{"type": "function", "function": tool} if are_bare and "function" not in tool else tool for tool in tools]


def _message(given: Values) -> tuple[Turn, bool]:
    speaker, body = ("from", "value") if given.get("from") is not None else ("role", "content")
    role = text_of(speaker, given).strip().lower()
    fields = {key: value for key, value in given.items() if key not in (speaker, body) and not is_blank(value)}
    content, calls = given.get(body), fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if not content and isinstance(fields.get("refusal"), str):  # OpenAI's place for an answer that declines
        content = fields.pop("refusal")
    if role in _CALLING_ROLES:
        parts = _THOUGHT_THEN_CALL.fullmatch(text_of(body, given))
        assert parts
        role, content, calls = "assistant", parts[1] or "", parts[2]
    role = _ROLES.get(role, role)
    if calls := _calls(calls) if calls else None:
        fields["tool_calls"] = calls
    if content is None and not (calls or role == "tool" or fields.keys() & REASONING):
        text_of(body, given)  # raises, and says whether it is null or absent
    is_wanted = _is_wanted(fields) if role == "assistant" else False
    return fields | {"role": role, "content": _content(body, content, role)}, is_wanted


def _is_wanted(fields: Turn) -> bool:
    weight = fields.pop("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise Unusable(f"a message has the weight {weight!r}", "Give 0 to leave it out of the loss, or else 1")
    is_refused = is_false(fields.get("label"))
    if is_refused or fields.get("label") in (True, "true"):
        del fields["label"]
    return bool(int(weight)) and not is_refused


def _content(name: str, content: Any, role: str) -> Any:
    """Text, or a list of its parts. A tool may also answer with any JSON value."""
    if content is None or content == []:
        return ""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if not (others := [part["type"] for part in content if part["type"] not in _TEXT_PARTS]):
            parts = [{"type": "text", "text": text_of("text", part)} for part in content]
            return parts if len(parts) > 1 else parts[0]["text"]
        if role != "tool":
            raise Unusable(f"a message has a part of the type {others[0]!r}, and only text can be trained on")
    return content if role == "tool" and not isinstance(content, str) else as_text(name, content)


def _calls(given: Any) -> list[Turn]:
    calls = as_json("tool_calls", given, "tool call")
    return [_call(call) for call in ([calls] if not isinstance(calls, list) else calls)]


def _call(call: Any) -> Turn:
    """A tool call with its arguments parsed. OpenAI's are a JSON string, which a template would encode again."""
    if isinstance(call, dict) and "function" not in call:
        named = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {"type": "function", "function": named} | ({"id": call["id"]} if "id" in call else {})
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable("a tool call has no name", 'Write it as {"function": {"name": "...", "arguments": {...}}}')
    if "arguments" in function:
        function = function | {"arguments": as_json("arguments", function["arguments"] or "{}", "mapping")}
    return call | {"function": function}
