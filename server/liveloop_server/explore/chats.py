"""A logged prompt as the conversation that it was."""

import json
from collections.abc import Iterator
from itertools import count

from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.admin import Json
from liveloop_server.language.policy import LanguagePolicy
from liveloop_server.logged_labels import shallow


def describe_chat(policy: LanguagePolicy, record: Record) -> Json:
    """`messages` is None for a completion, and for a prompt that the template cannot have written."""
    request = record.language
    chat = policy.recovery.conversation(request.prompt_token_ids, request.conversation)
    if chat is None:
        return {"messages": None, "tools": []}
    pictures = count()
    tools = [
        {"name": tool.name, "description": tool.description, "parameters": shallow(tool.parameters)}
        for tool in chat.tools
    ]
    return {"messages": [_message(message, pictures) for message in chat.messages], "tools": tools}


def _message(message: Json, pictures: Iterator[int]) -> Json:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return {
        "role": message["role"],
        "content": message["content"],
        "pictures": [next(pictures) for part in message.get("parts", ()) if part["type"] == "image"],
        "tool_calls": [
            {"name": own["name"], "arguments": json.dumps(own["arguments"], ensure_ascii=False)}
            for own in functions
        ],
        "reasoning": message.get("reasoning") or None,
        "name": message.get("name") or None,
    }
