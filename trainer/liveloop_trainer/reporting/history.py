"""Each batch's point in the dashboard's charts."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from liveloop_core.formats import FORMAT
from liveloop_core.log.updates import UpdateLog
from liveloop_policies.training.samples import Sample
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.reporting.reports import as_json

Json = dict[str, Any]

_COPIED = ("time_ms", "outcome", "version", "parent", "samples", "kl", "entropy", "parity_error", "parity_kl")


def history_point(log: UpdateLog, batch: Batch, report: Json) -> Json:
    """The report has its `version`, which is None unless one was published."""
    point: Json = {"format": FORMAT, **{name: report.get(name) for name in _COPIED}}
    point["reward"] = mean_with_interval(_clusters(own for own in batch.samples if not own.is_pick))
    return as_json(point | _returns(log))


def mean_with_interval(clusters: Sequence[Sequence[float]]) -> Json | None:
    """The mean of all values, and a 95% interval for which only the clusters need be independent.

    Its variance is the jackknife's, leaving out a cluster at a time, which stays honest where one is large.
    """
    count = sum(map(len, clusters))
    if not count:
        return None
    mean = sum(map(sum, clusters)) / count
    units = len(clusters)
    figures: Json = {"mean": mean, "low": None, "high": None, "count": count, "units": units}
    if units < 2:
        return figures
    shifts = ((sum(own) - mean * len(own)) / (count - len(own)) for own in clusters)
    reach = _student(units - 1) * math.hypot(*shifts) * math.sqrt(1 - 1 / units)
    return figures | {"low": mean - reach, "high": mean + reach}


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, by its Cornish-Fisher expansion, which is within 1% from 2 on."""
    terms = (1.95996, 2.37227, 2.82250, 2.55585, 1.58953)
    return 12.706 if freedom == 1 else sum(term / freedom**power for power, term in enumerate(terms))


def _clusters(samples: Iterable[Sample]) -> list[list[float]]:
    """Rewards, together where their samples are linked by a group, a user or an episode.

    An episode of several turns counts once, by its first turn, whose reward includes all that followed.
    """
    rewarded = [(sample, sample.reward) for sample in samples if sample.reward is not None]
    parents: dict[Hashable, Hashable] = {}
    first_turns: dict[tuple[int, int], int] = {}

    def root(label: Hashable) -> Hashable:
        while parents.setdefault(label, label) != label:
            parents[label] = parents[parents[label]]
            label = parents[label]
        return label

    for sample, _ in rewarded:
        context = sample.answer.record.context
        episode = (sample.group, sample.episode)
        first_turns[episode] = min(sample.turn, first_turns.get(episode, sample.turn))
        for label in (("user", context.user), ("episode", context.episode_id)):
            if label[1]:
                parents[root(label)] = root(sample.group)
    clusters: defaultdict[Hashable, list[float]] = defaultdict(list)
    for sample, reward in rewarded:
        if sample.turn == first_turns[sample.group, sample.episode]:
            # A segment's are by step.
            clusters[root(sample.group)] += sample.answer.output.rewards or [reward]
    return list(clusters.values())


def _returns(log: UpdateLog) -> Json:
    """Of the streamed episodes that have ended since the last point, as far as the join keeps them."""
    kept = log.episode_returns()
    new = kept.finished - log.last_point().get("episodes", 0) if kept.finished else 0
    returns = kept.recent[-new:] if new > 0 else []
    return {"episodes": kept.finished, "return": mean_with_interval([[own] for own in returns])}
