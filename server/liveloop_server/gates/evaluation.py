"""A candidate beside the live version, on the evaluation set."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean

from liveloop_core.config import EvaluationConfig
from liveloop_core.gates.gating import Interval, judge_difference
from liveloop_core.graders.grades import Failure, Grade
from liveloop_core.units import format_duration
from liveloop_core.versions.decisions import Finding, Json
from liveloop_server.gates.exams import Exam, exam_for
from liveloop_server.policy import Policy
from liveloop_server.service import Service

_NO_OPINION = Failure("no function had an opinion")


class Evaluation:
    def __init__(self, service: Service, policy: Policy, config: EvaluationConfig) -> None:
        self._config, self._exam = config, exam_for(service, policy, config)
        self._scores: dict[int, dict[int, float]] = {}  # by version and row

    async def judge(self, candidate: int, live: int) -> Finding:
        """The caller holds both versions, and may cancel this."""
        self._scores = {version: self._scores.get(version, {}) for version in (live, candidate)}
        async with self._exam.open() as size:
            sitting = _Sitting(self._exam, self._config, self._scores, size)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._config.timeout):
                    await sitting.run()
        return sitting.finding(candidate, live)


class _Sitting:
    """Fills in the scores that are lacking. A failure is not kept, so the next sitting tries it again."""

    def __init__(
        self, exam: Exam, config: EvaluationConfig, scores: dict[int, dict[int, float]], size: int
    ) -> None:
        self._exam, self._config, self._scores, self._size = exam, config, scores, size
        self._failures: list[str] = []  # one for each row that lacks a score

    async def run(self) -> None:
        rows = iter(range(self._size))
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._config.concurrency):
                tasks.create_task(self._work(rows))

    def finding(self, candidate: int, live: int) -> Finding:
        own, others, config = self._scores[candidate], self._scores[live], self._config
        rows, failures = sorted(own.keys() & others.keys()), self._failures
        evidence: Json = {"rows": self._size, "scored": len(rows), "unscored": len(failures)}
        evidence |= {"last_failure": failures[-1] if failures else None, "margin": config.margin}
        if self._is_lost:
            lack = f"{len(failures)} of {self._size} rows have no score, which is more than max_unscored"
            return Finding("skip", f"{lack}; {failures[-1]}", evidence)
        if len(rows) + len(failures) < self._size:
            progress = f"{len(rows)} of {self._size} rows were scored"
            return Finding("skip", f"only {progress} in {format_duration(config.timeout)}", evidence)
        difference = Interval.of_mean([own[row] - others[row] for row in rows])
        evidence |= {
            "candidate": Interval.of_mean([own[row] for row in rows])._asdict(),
            "live": Interval.of_mean([others[row] for row in rows])._asdict(),
            "difference": difference._asdict(),
        }
        return judge_difference(difference, config.margin, evidence)

    @property
    def _is_lost(self) -> bool:
        return len(self._failures) / self._size > self._config.max_unscored

    async def _work(self, rows: Iterator[int]) -> None:
        while not self._is_lost and (row := next(rows, None)) is not None:
            for version, scores in self._scores.items():
                score = scores[row] if row in scores else await self._score(row, version)
                if isinstance(score, Failure):
                    self._failures.append(f"{self._exam.name(row)}, version {version}: {score.reason}")
                    break
                scores[row] = score
            await asyncio.sleep(0)

    async def _score(self, row: int, version: int) -> float | Failure:
        repeats, values = self._config.repeats, []
        for seed in range(row * repeats, (row + 1) * repeats):
            grade = await self._grade(row, seed, version)
            if grade is None or isinstance(grade, Failure):
                return grade or _NO_OPINION
            values.append(grade)
        return fmean(values)

    async def _grade(self, row: int, seed: int, version: int) -> Grade:
        try:
            return await self._exam.grade(row, seed, version)
        except Exception as error:  # a row that is refused, a model that overflows, an environment's fault
            return Failure(f"{type(error).__name__}: {error}")
