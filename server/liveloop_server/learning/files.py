"""Checking the whole of a file, and making its examples. Nothing is stored here."""

import hashlib
import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from liveloop_core.archive.examples import Example
from liveloop_core.errors import InvalidRequest
from liveloop_core.imports.tables import Table, read_table, tidy
from liveloop_core.log.comparisons import is_comparison
from liveloop_core.log.ids import Key, number_of
from liveloop_core.log.sides import LEAST_RATINGS
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_server.admin_requests import Learn
from liveloop_server.learning.formats import Format, Formats, Taught
from liveloop_server.learning.naming import Naming
from liveloop_server.learning.silence import silent_rows
from liveloop_server.policy import Policy

MAX_EXAMPLES = 200_000  # a serving replica holds some 5 kB for each
MAX_TOKENS = 100_000_000  # each turn of a chat repeats those before it
_TOKENS_PER_OPTION = 16  # what holding one costs, beside its own tokens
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
    found = _Found(policy.name, asked.name)
    problems = []
    skipped = {}
    for place, cells in table.rows:
        try:
            lessons = list(kind.read(cells))
        except (ValueError, InvalidRequest) as error:
            problems.append(f"{asked.name}, {place}: {error}")
            if len(problems) == _MAX_NAMED:
                break
            continue
        if not lessons:
            skipped[place] = cells
        for taught in lessons:
            found.add(place, taught)
    if problems:
        raise InvalidRequest("\n".join([*problems, "nothing was learned"]))
    groups = found.groups
    if not groups:
        raise InvalidRequest(f"{asked.name} has only {kind.skipped}")

    ratings = _ratings(own for group in groups.values() for own in group.values())
    silent = set()
    for place, taught in silent_rows(kind, ratings, skipped):
        found.add(place, taught)
        silent.add(place)
    unused = [place for place in skipped if place not in silent]

    notes = [*table.notes, *kind.notes]
    if silent:
        notes.append(f"its ratings have only one side, so {len(silent):,} unrated rows stand for the other")
    if unused:
        notes.append(f"{kind.skipped} are skipped: {len(unused):,}, from {unused[0]}")
    ordered = [(name, list(groups[name].values())) for name in sorted(groups)]
    everything = [example for _, group in ordered for example in group]
    _require_signal(everything, asked.name)
    standing = _standings(_ratings(everything))
    keys = "".join(f"{own.key}{own.reward}{own.correction!r}{own.feedback or ''}" for own in everything)
    digest = f"file-{hashlib.sha256(keys.encode()).hexdigest()[:32]}"
    # Old logs are often sorted by label or by rating, and each batch would then teach one thing only.
    random.Random(f"{policy.config.train.seed} {digest}").shuffle(ordered)
    numbered = [
        [
            replace(
                own, source=digest, standing=standing.get(_rating(own)), group=number_of(name), episode=at
            )
            for at, own in enumerate(group)
        ]
        for name, group in ordered
    ]
    return CheckedFile(digest, numbered, [f"{asked.name}: {note}" for note in notes])


class _Found:
    """A file's examples so far, within its limits."""

    def __init__(self, policy: str, file: str) -> None:
        self.groups: dict[str, dict[Key, Example]] = {}
        self._naming = Naming(policy)
        self._file = file
        self._examples = 0
        self._tokens = 0

    def add(self, place: str, taught: Taught) -> None:
        self._naming.name(taught.examples)
        group = self.groups.setdefault(taught.group or taught.examples[0].record.id, {})
        group |= {example.key: example for example in taught.examples}
        self._examples += len(taught.examples)
        self._tokens += sum(map(_tokens, taught.examples))
        if self._examples > MAX_EXAMPLES or self._tokens > MAX_TOKENS:
            limits = f"{MAX_EXAMPLES:,} examples or {MAX_TOKENS:,} tokens"
            raise InvalidRequest(f"{self._file} has more than {limits} by {place}: split it")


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
    kind = formats.table(asked.model_copy(update={"user": user}), [cells for _, cells in table.rows])
    if user and not asked.user:
        kind.notes.append(f"the column {user!r} names each row's user")
    return kind


def _tokens(example: Example) -> int:
    request = example.record.language
    answer = example.record.outputs[example.choice].language.token_ids
    options = sum(_TOKENS_PER_OPTION + len(option.token_ids) for option in request.options)
    return len(request.prompt_token_ids) + len(answer) + options


def _rating(example: Example) -> float | None:
    """A pick is 1 or 0, whatever the file's scale."""
    return None if is_comparison(example.record) else example.reward


def _ratings(examples: Iterable[Example]) -> list[float]:
    return [rating for rating in map(_rating, examples) if rating is not None]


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
    if len(rewards) == 1 and all(own.correction is None and own.feedback is None for own in examples):
        raise InvalidRequest(
            f"every rating in {name} is {rewards.pop():g}, and equal ratings teach nothing. Keep the "
            f"unrated rows in it, which stand for the other side of {LEAST_RATINGS} ratings or more. "
            "If these are answers to imitate, give a table's --input and --output without --reward",
            code="no_signal",
        )
