"""The prose of docs/vllm-compatibility.md. A key may hold several names, with spaces between them."""

# ruff: noqa: E501 (a row of a Markdown table cannot be wrapped)

TEMPLATE = """\
# vLLM's API, field by field

Use this page to check whether a client of `vllm serve` {release} will work with liveloop. It lists every route and
request field that vLLM has for a text model. [The API](api.md) has liveloop's limits and additions, and
[commands](commands.md) has the flags.

## What differs

| what | in liveloop |
|---|---|
| a field that neither server knows | is ignored at any depth, as in vLLM. Rewards, admin requests and control steps refuse it |
| `capture`, `episode_id`, `episode_end`, `group_id`, `group_size` | are refused outside `metadata`, because ignoring them would log or credit an answer wrongly |
| `guided_json`, `guided_regex`, `guided_choice`, `guided_grammar`, `guided_whitespace_pattern` | are read as `structured_outputs`. vLLM {release} ignores them, and answers with no constraint |
| OpenAI's `functions`, `audio`, `web_search_options`, and `best_of` above 1 | are refused, where vLLM ignores them |
| `/metrics`, `/version` | give liveloop's own [metrics](monitoring.md) and version, and none of vLLM's |
| a reply's `id` | is liveloop's own. Send the [reward](rewards.md) with it |

## Routes

{routes}

## Fields

| entry | meaning |
|---|---|
| yes | supported. A sampling setting is logged, and the trainer applies it too |
| refused | unsupported, and would change the answer, so it gets a 400. A null or a value with no effect is accepted |
| passed over | ignored, since it cannot change the answer |
| empty | vLLM has no such field on this route. liveloop still takes sampling fields on every route that generates |

{fields}

## Several prompts

A completion's `prompt` may be a list of up to 256 texts, or of lists of token ids. If one prompt is refused, none
is run. The choice at `index` is answer `index % n` to prompt `index // n`.

Each prompt is logged and trained on as a separate request, and each choice has that request's `id` and
`policy_version`. You can also send feedback to the reply's own `id`: with `index` for one choice, or without for all.

## Scoring a prompt

```sh
curl localhost:8000/v1/completions -H 'content-type: application/json' \\
  -d '{{"prompt": "The capital of France is Paris", "max_tokens": 0, "echo": true, "logprobs": 1}}'
```

`prompt_logprobs`, and a completion's `echo` with `logprobs`, give each prompt token's log-probability under the
model's own distribution, with up to 20 alternatives. Such a prompt bypasses the cache, so its timing and
`cached_tokens` reveal nothing about other requests. The context must have room for one more token.

A reply holds up to 1,048,576 such entries, counted as `prompt tokens * (alternatives + 1) * n`. A
request with `max_tokens: 0` has no answer, and is not logged.

## How this page is made

`tests/engines/test_compatibility.py` builds the tables from vLLM's request models and application, and from what
liveloop's own checks do with each field. It fails if the page differs. After `scripts/setup-vllm`, this rewrites it:

```sh
.venv-vllm/bin/python -m tests.engines.compatibility
```
"""

_NOT_REPLAYED = "the trainer could not score such an answer again"
_ONE_ENGINE = "a replica is one engine, with a cache of its own"
_RENDERING = "it is for vLLM's render routes"

FIELD_NOTES = {
    "allowed_token_ids": "up to 1,024. Refused where a schema or a call is enforced",
    "background": "an answer is made only while its client listens",
    "bad_words": (
        "each is ruled out with and without a leading space, up to 128 spellings and 1,024 tokens in all. "
        "Refused where a schema or a call is enforced"
    ),
    "cache_salt": "even without one, users [do not share](api.md#the-prompt-cache) what they wrote",
    "chat_template": "a template is a program, so only the server's config gives one",
    "documents": "a prompt that has them is never cached for another user",
    "ec_transfer_params kv_transfer_params": _ONE_ENGINE,
    "echo": "see [scoring a prompt](#scoring-a-prompt). Refused with `suffix`",
    "enable_response_messages previous_input_messages": "they carry vLLM's own form of gpt-oss's messages",
    "ignore_eos": "refused where a schema or a call is enforced",
    "include_reasoning": "in a chat, false leaves the reasoning out of the reply. It is still sampled and trained on",
    "length_penalty": "it counts only in a beam search",
    "logprob_token_ids": "use `top_logprobs`, or [a choice](choices.md), which gives every option's probability",
    "logprobs": "after the sampling settings. vLLM's default is before them",
    "max_completion_tokens max_output_tokens max_tokens": (
        "lowered to what the context leaves. vLLM refuses one that is larger than the whole context"
    ),
    "max_tool_calls": "it limits only built-in tools, and there are none",
    "media_io_kwargs mm_processor_kwargs": "the trainer must see a picture as the server did",
    "metadata": "also holds [liveloop's labels](api.md)",
    "min_p": "after the temperature, and before `top_k` and `top_p`",
    "min_tokens": "holds back the end tokens, `stop_token_ids` (128 in all) and `stop`, unless a grammar allows only the end",
    "mm_payload return_mm_kwargs return_token_offsets": _RENDERING,
    "model": "chat, completions and the tokenizer's routes may leave it out where there is one language policy",
    "priority": (
        "among waiting requests, the lowest goes first. "
        'Under the vLLM engine it counts only with `vllm.scheduling_policy = "priority"`'
    ),
    "prompt": (
        "a completion may have [several](#several-prompts). A response's stored prompt is refused. "
        "`/tokenize` takes 4,194,304 characters, even past the context"
    ),
    "prompt_cache_key": "the cache is separated by [user](api.md#the-prompt-cache)",
    "prompt_embeds": "the trainer needs the prompt as tokens",
    "prompt_logprobs": "see [scoring a prompt](#scoring-a-prompt). Not in a stream, nor with a choice",
    "repetition_detection": "not implemented",
    "request_id": "a [reward](rewards.md#naming-a-request) can name it. It does not become the reply's `id`",
    "routed_experts_prompt_start": "no experts are returned",
    "seed": "-1 means no seed. A seed gives a different answer than in `vllm serve`",
    "service_tier": "there is one tier",
    "session_id": "to credit a run of calls, use `metadata.episode_id`",
    "spaces_between_special_tokens": "no spaces are ever added",
    "stream_interval": "a chunk is sent as soon as there is text for it",
    "structured_outputs.choice": "the options are [scored whole](choices.md), and not token by token",
    "structured_outputs.disable_additional_properties": "set `additionalProperties` in the schema",
    "structured_outputs.structural_tag": "use `tools`",
    "suffix": "for a model that fills in the middle",
    "thinking_token_budget": "not implemented: limit the whole answer with `max_tokens`",
    "tokens": "up to 1,048,576",
    "top_logprobs": "up to 20, and only in a chat",
    "truncate_prompt_tokens": (
        "-1 leaves room for `max_tokens`, up to half of the context. The record holds the cut prompt. "
        "Refused where it would cut a prompt that has pictures or a `suffix`"
    ),
    "use_beam_search vllm_xargs watermarking": _NOT_REPLAYED,
    "user": "is recorded, for [canaries](releases.md#the-canary) and [deletion](privacy.md)",
}

MISSING_ROUTES = {
    "/docs /docs/oauth2-redirect /redoc": "such pages load scripts from other hosts; `/openapi.json` is served",
    "/generative_scoring /v1/systemone": "[a choice](choices.md) with `logprobs` scores a set of answers",
    "/inference/v1/generate": "`/v1/completions` takes token ids, and gives them with `return_token_ids`",
    "/inference/v1/abort_requests": "closing the connection ends a request",
    "/invocations": "SageMaker's route",
    "/is_scaling_elastic_ep /scale_elastic_ep /kv_event_sources": _ONE_ENGINE,
    "/load": "not implemented",
    "/v1/chat/completions/batch": "send a request for each chat",
    "/v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render": (
        "use `/tokenize`"
    ),
    "/v1/chat/completions/derender /v1/completions/derender": "use `/detokenize`",
    "/v1/responses/{id}/cancel": "no response runs in the background",
}
