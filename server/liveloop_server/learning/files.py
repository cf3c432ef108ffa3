"""Checking the whole of a file, and making its examples. Nothing is stored here."""

import hashlib
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from liveloop_core.archive.examples import Example, number_of
from liveloop_core.errors import InvalidRequest
from liveloop_core.imports.tables import Table, read_table, tidy
from liveloop_core.log.ids import InferenceId
from liveloop_core.units import now_ms
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_server.admin_requests import Learn
from liveloop_server.learning.formats import Format, Formats, Taught
from liveloop_server.policy import Policy

MAX_EXAMPLES = 200_000  # a serving replica holds some 5 kB for each
MAX_TOKENS = 100_000_000  # each turn of a chat repeats those before it
_RATINGS_PER_STRAY = 50
_MAX_NAMED = 10  # bad rows
_USER_COLUMNS = ("user", "user_id", "user id")


@dataclass
class CheckedFile:
    digest: str  # of what it teaches, whatever its name, its format and the order of its rows
    groups: list[list[Example]]  # in the order in which they are learned
    notes: list[str] = field(default_factory=list)


def check_file(policy: Policy, sampler: LanguageSampler, path: Path, asked: Learn) -> CheckedFile:
    """Raises InvalidRequest, which names the first bad rows."""
    table = read_table(path, asked.columns, Path(asked.name))
    kind = _format_of(table, asked, Formats(policy, sampler))
    naming = _Naming(policy.name)
    groups: dict[str, dict[tuple[str, int], Example]] = {}
    problems = []
    skipped = []
    examples = 0
    tokens = 0
    for place, cells in table.rows:
        try:
            found = list(kind.read(cells))
        except (ValueError, InvalidRequest) as error:
            problems.append(f"{asked.name}, {place}: {error}")
            if len(problems) == _MAX_NAMED:
                break
            continue
        if not found:
            skipped.append(place)
        for taught in found:
            naming.name(taught)
            group = groups.setdefault(taught.group or taught.examples[0].record.id, {})
            group |= {example.key: example for example in taught.examples}
            examples += len(taught.examples)
            tokens += sum(map(_tokens, taught.examples))
        if examples > MAX_EXAMPLES or tokens > MAX_TOKENS:
            limits = f"{MAX_EXAMPLES:,} examples or {MAX_TOKENS:,} tokens"
            raise InvalidRequest(f"{asked.name} has more than {limits} by {place}: split it")
    if problems:
        raise InvalidRequest("\n".join([*problems, "nothing was learned"]))
    if not groups:
        raise InvalidRequest(f"{asked.name} has only {kind.skipped}")

    notes = [*table.notes, *kind.notes]
    if skipped:
        notes.append(f"{kind.skipped} are skipped: {len(skipped):,}, from {skipped[0]}")
    ordered = [(name, list(groups[name].values())) for name in sorted(groups)]
    everything = [example for _, group in ordered for example in group]
    _require_signal(everything, asked.name)
    standing = _standings([own.reward for own in everything if own.reward is not None])
    keys = "".join(f"{own.key}{own.reward}{own.correction!r}" for _, group in ordered for own in group)
    digest = f"file-{hashlib.sha256(keys.encode()).hexdigest()[:32]}"
    # Old logs are often sorted by label or by rating, and each batch would then teach one thing only.
    random.Random(f"{policy.config.train.seed} {digest}").shuffle(ordered)
    numbered = [
        [
            replace(own, source=digest, standing=standing.get(own.reward), group=number_of(name), episode=at)
            for at, own in enumerate(group)
        ]
        for name, group in ordered
    ]
    return CheckedFile(digest, numbered, [f"{asked.name}: {note}" for note in notes])


def _format_of(table: Table, asked: Learn, formats: Formats) -> Format:
    names = list(dict.fromkeys(name for _, cells in table.rows for name in cells))
    if not asked.columns:
        known = formats.recognise(table.rows[0][1])
        if known:
            return known
        raise InvalidRequest(
            f"{asked.name} is not OpenAI's fine-tuning or preference JSONL, nor an export of `liveloop log`. "
            f"For a table, name its columns with --input, --output, and --reward or --correction. It has "
            f"{', '.join(map(repr, names)):.600}"
        )
    taken = {tidy(column).casefold() for column in asked.columns}
    free = (name for name in names if tidy(name).casefold() in set(_USER_COLUMNS) - taken)
    user = asked.user or next(free, None)
    kind = formats.table(asked.model_copy(update={"user": user}))
    if user and not asked.user:
        kind.notes.append(f"the column {user!r} names each row's user")
    return kind


class _Naming:
    """A row's id comes of what it holds, so one that a later file repeats is known again."""

    def __init__(self, policy: str) -> None:
        self._policy = policy
        self._created_ms = now_ms()
        self._repeats = Counter[bytes]()

    def name(self, taught: Taught) -> None:
        record = taught.examples[0].record
        if record.id:
            return
        feedback = repr([(example.reward, example.correction) for example in taught.examples])
        content = hashlib.sha256(record.SerializeToString(deterministic=True) + feedback.encode()).digest()
        self._repeats[content] += 1  # the same rating twice is two ratings
        nonce = hashlib.blake2b(content + self._repeats[content].to_bytes(4), digest_size=8).digest()
        record.id = str(InferenceId(self._policy, len(record.outputs), False, created_ms=0, nonce=nonce))
        record.policy = self._policy
        record.created_ms = self._created_ms


def _tokens(example: Example) -> int:
    record = example.record
    return len(record.language.prompt_token_ids) + len(record.outputs[example.choice].language.token_ids)


def _standings(ratings: list[float]) -> dict[float | None, float]:
    """Each one's place from the worst to the best. A few strays beyond those do not stretch the scale."""
    ordered = sorted(ratings)
    if len(set(ordered)) < 2:
        return {}
    margin = len(ordered) // _RATINGS_PER_STRAY
    if ordered[margin] == ordered[-1 - margin]:
        margin = 0
    low = ordered[margin]
    high = ordered[-1 - margin]
    return {rating: min(1.0, max(0.0, (rating - low) / (high - low))) for rating in ordered}


def _require_signal(examples: list[Example], name: str) -> None:
    rewards = {example.reward for example in examples}
    if len(rewards) == 1 and all(example.correction is None for example in examples):
        raise InvalidRequest(
            f"every rating in {name} is {rewards.pop():g}, and equal ratings teach nothing. If those are "
            "answers to imitate, give a table's --input and --output without --reward",
            code="no_signal",
        )
