"""Tiny chat models whose templates follow the conventions of the common model families."""

import torch
import transformers

from tests.tiny_models import build_tiny_model, plain_model

CONTEXT = 4096
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>"]


def _template(calls="", checks="", opening=""):
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for message in messages %}" + checks + "<|im_start|>{{ message.role }}\n"
        "{{ message.content }}"
        "{% if 'tool_calls' in message %}" + calls + "{% endif %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


def _each(call):
    return "{% for call in message.tool_calls %}" + call + "{% endfor %}"


_HERMES = _each("<tool_call>\n{{ call.function | tojson }}\n</tool_call>")
_THOUGHT = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
_NINE = (
    "{% for id in (message.tool_calls or []) | map(attribute='id') | list + [message.tool_call_id] %}"
    "{% if id and id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
    "{% endfor %}"
)
TEMPLATES = {
    "hermes": _template(_HERMES),
    "llama3_json": _template(
        _each('{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}')
    ),
    "mistral": _template("[TOOL_CALLS] [" + _each("{{ call.function | tojson }}") + "]", checks=_NINE),
    "xml": _template(_each("<function={{ call.function.name }}>{{ call.function.arguments }}</function>")),
    "thinking": _template(_HERMES, _THOUGHT, "{% if enable_thinking is false %}<think></think>{% endif %}"),
    "opened": _template(_HERMES, _THOUGHT, "<think>\n"),
    "toolless": None,  # the tiny model's own, which refuses the role `tool`
}


def build_chat_model(folder, template, special):
    """With `special` the markers are special tokens; without, the model must spell them."""
    build_tiny_model(folder)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), plain_model(folder)
    tokenizer.chat_template = TEMPLATES[template] or tokenizer.chat_template
    if special:
        tokenizer.add_tokens(MARKERS, special_tokens=True)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.max_position_embeddings = CONTEXT
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
