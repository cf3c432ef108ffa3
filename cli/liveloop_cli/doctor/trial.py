"""Two real rounds of generating, rewarding, updating and swapping, through the public API."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx
import tomlkit

from liveloop import Answer, Client, LiveloopError
from liveloop_cli.rehearse.pace import Pace
from liveloop_cli.sandbox import Sandbox
from liveloop_core.config import DiffusionConfig, LanguageConfig, WorkflowConfig

ROUNDS = 2  # the second is warm, and its parity is that of a swapped version
_BATCH = 8
PICTURES = 4  # in a batch
_ANSWER_TOKENS = 32
_NEVER = "30d"
_OPENINGS = ["Once upon a time", "The recipe needs", "Dear team,", "In short,"]
_FILLER = " and so on"
_FILLERS_TRIED = 4
SHOWN_FIGURES = ("parity_error", "parity_kl", "kl")
# They reach outside the sandbox, or would hold back a version.
_LEFT_OUT = {"rewards", "release", "capture", "archive", "explore", "teacher"}

Examined = LanguageConfig | DiffusionConfig | WorkflowConfig


class TrialFailed(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    max_context: int
    longest: int  # of the requests that were trained on, in tokens
    generated_per_second: float
    trained_per_second: float
    version: int
    figures: dict[str, float]


def trial_config(policies: dict[str, Examined]) -> str:
    """All that decides memory and speed stays as the user wrote it."""
    tables = {}
    for name, policy in policies.items():
        table = policy.model_dump(mode="json", exclude=_LEFT_OUT, exclude_unset=True, exclude_none=True)
        train = table.setdefault("train", {})
        train |= {
            "batch_size": _BATCH if isinstance(policy, LanguageConfig) else PICTURES,
            "max_wait": _NEVER,
        }
        if isinstance(policy, DiffusionConfig):
            train["algorithm"] = policy.train.algorithm  # which a key that is left out may have chosen
            table["explore"] = policy.explore.model_dump(
                exclude={"share"}, exclude_unset=True, exclude_none=True
            )
        elif isinstance(policy, WorkflowConfig):
            del table["train"]  # its stages have been handed that
        if not policy.train.learning_rate:  # at 0 there would be no version to swap to
            train.pop("learning_rate", None)
        tables[name] = table | {"rewards": {"window": _NEVER}}
    return tomlkit.dumps({"policies": tables})


def run_trial(sandbox: Sandbox, name: str, policy: LanguageConfig, fills_context: bool) -> Trial:
    """With `fills_context`, one request of the first round is about as long as any that can be served."""
    context = _max_context(sandbox, name)
    answer_tokens = min(_ANSWER_TOKENS, context // 4)
    at_once = min(_BATCH, policy.max_running)
    with sandbox.client() as client, ThreadPoolExecutor(at_once) as pool:
        pace = Pace(sandbox, client, name, policy)

        def ask(number: int, prompt: str) -> Answer:
            options: Any = {"temperature": 1, "seed": number, "ignore_eos": True, "user": f"user {number}"}
            options["top_k"] = 0  # a model's own may be 1, which would make all the answers alike
            return client.complete(name, prompt, max_tokens=answer_tokens, **options)

        longest = 0
        for version in range(1, ROUNDS + 1):
            prompts = [_OPENINGS[at % len(_OPENINGS)] for at in range(_BATCH)]
            if fills_context and version == 1:
                prompts[0] = _prompt_of(client, name, context - answer_tokens)
            began = time.perf_counter()
            answers = list(pool.map(ask, range(version * _BATCH, (version + 1) * _BATCH), prompts))
            seconds = time.perf_counter() - began
            lengths = [answer.prompt_tokens + answer.completion_tokens for answer in answers]
            longest = max(longest, *lengths)
            pace.teach([{"id": answer.id, "value": at % 2} for at, answer in enumerate(answers)])
            update = require_swapped(pace.status, version)
    return Trial(
        max_context=context,
        longest=longest,
        generated_per_second=sum(answer.completion_tokens for answer in answers) / seconds,
        trained_per_second=sum(lengths) / update["seconds"],
        version=pace.status["version"],
        figures={figure: update[figure] for figure in SHOWN_FIGURES if update.get(figure) is not None},
    )


def require_swapped(status: dict[str, Any], version: int, is_audited: bool = True) -> dict[str, Any]:
    """Returns the update's report."""
    update: dict[str, Any] = status["last_update"] or {}
    if status["set_aside"]["count"]:
        raise TrialFailed(f"an answer could not be trained on: {status['set_aside']['latest'][0]['reason']}")
    if status["latest_version"] < version:
        reason = update.get("reason") or status["diagnosis"]
        raise TrialFailed(f"update {version} ended as {update.get('outcome')}: {reason}")
    if status["version"] < version:
        raise TrialFailed(f"the server did not take version {version}: {status['diagnosis']}")
    if is_audited and update.get("parity_kl") is None:
        raise TrialFailed(f"update {version} made no parity audit")
    return update


def _prompt_of(client: Client, name: str, tokens: int) -> str:
    """One of just under so many. Only the server knows how many tokens a text has."""

    def length(fillers: int) -> int:
        answer = client.complete(name, _FILLER * fillers, max_tokens=1, metadata={"capture": False})
        return answer.prompt_tokens

    first = length(1)
    each = (length(1 + _FILLERS_TRIED) - first) / _FILLERS_TRIED
    return _FILLER * (1 + int((tokens - first) / each))


def _max_context(sandbox: Sandbox, name: str) -> int:
    headers = {"Authorization": f"Bearer {sandbox.key}"}
    try:
        reply = httpx.get(f"{sandbox.url}/v1/models", headers=headers, trust_env=False, timeout=60)
        models = reply.raise_for_status().json()["data"]
    except httpx.HTTPError as error:
        raise LiveloopError(f"the server does not list its models: {error}") from None
    return int(next(model["max_model_len"] for model in models if model["id"] == name))
