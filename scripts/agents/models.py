"""A scripted model in each vendor's streaming format. It edits a file, runs a command, and then only says so."""

import json
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]

KEY = "sk-scripted-model-key"
FIRST, SECOND, DONE = "Greet the walrus.", "Now rest.", "The walrus was greeted."
FILE, OLD, NEW = "greeting.txt", "hello", "hello walrus"
COMMAND = "echo ran >ran.txt; curl -sS https://other.test/ || true"
USAGE = {"input_tokens": 1, "output_tokens": 1}


def anthropic(request: Json) -> list[Json]:
    calls = [
        ("Read", {"file_path": FILE}),
        ("Edit", {"file_path": FILE, "old_string": OLD, "new_string": NEW}),
        ("Bash", {"command": COMMAND}),
    ]
    made = json.dumps(request["messages"]).count('"tool_result"')
    block: Json = {"type": "text", "text": ""}
    delta, reason = {"type": "text_delta", "text": DONE}, "end_turn"
    if request.get("tools") and made < len(calls):
        name, arguments = calls[made]
        block, reason = {"type": "tool_use", "id": f"toolu_{made}", "name": name, "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    message = {"id": f"msg_{len(request['messages'])}", "type": "message", "role": "assistant", "content": []}
    return [
        {"type": "message_start", "message": {**message, "model": request["model"], "usage": USAGE}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": USAGE},
        {"type": "message_stop"},
    ]


def openai_responses(request: Json) -> list[Json]:
    patch = f"*** Begin Patch\n*** Update File: {FILE}\n@@\n-{OLD}\n+{NEW}\n*** End Patch\n"
    items: list[Json] = [
        {"type": "custom_tool_call", "call_id": "edit", "name": "apply_patch", "input": patch},
        {"type": "function_call", "call_id": "run", "name": "exec_command", "arguments": json.dumps({"cmd": COMMAND})},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": DONE}]},
    ]
    made = sum(item.get("type", "").endswith("call_output") for item in request["input"])
    return [
        {"type": "response.created", "response": {"id": f"resp_{made}"}},
        {"type": "response.output_item.done", "item": items[min(made, 2)]},
        {"type": "response.completed", "response": {"id": f"resp_{made}", "usage": {**USAGE, "total_tokens": 2}}},
    ]


def openai_chat(request: Json) -> list[Json]:
    """Aider's models have no tools. They answer with the whole new file."""
    is_first = SECOND not in json.dumps(request["messages"])
    text = f"{DONE}\n\n{FILE}\n```\n{NEW}\n```\n" if is_first else DONE
    chunk = {"id": "chat", "object": "chat.completion.chunk", "created": 0, "model": request["model"]}
    return [
        {**chunk, "choices": [{"index": 0, "delta": {"role": "assistant", "content": text}}]},
        {**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    ]


BY_PATH: dict[str, Callable[[Json], list[Json]]] = {
    "/v1/messages": anthropic,
    "/v1/responses": openai_responses,
    "/v1/chat/completions": openai_chat,
}
