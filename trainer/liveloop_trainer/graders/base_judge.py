"""The policy's own base model as the judge of replies: the trainer's weights, with the adapter switched off.

That switch is for the whole model, so it judges on the training thread, between two updates.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

import torch

from liveloop_core.errors import InvalidRequest
from liveloop_core.graders.grades import Failure
from liveloop_core.graders.known_replies import known_replies
from liveloop_core.graders.replies import QUESTIONS, Reading, Reply
from liveloop_policies.chats import Chats
from liveloop_policies.interfaces import Scorer
from liveloop_trainer.checks.screening import SCORING_ERRORS, describe_error
from liveloop_trainer.graders.probe import Probe

_LEAST_RECALL = 0.5

Probes = dict[Reading, Probe]


class BaseJudge:
    def __init__(self, scorer: Scorer, chats: Chats) -> None:
        self._scorer = scorer
        self._chats = chats
        self._asked: deque[tuple[Reply, Future[Reading | Failure]]] = deque()
        self._probes: dict[str, Probes | Failure] = {}  # by role, once a reply has needed them

    async def read(self, reply: Reply) -> Reading | Failure:
        """From another thread. It waits for `work`."""
        future: Future[Reading | Failure] = Future()
        self._asked.append((reply, future))
        return await asyncio.wrap_future(future)

    def work(self) -> bool:
        """Judge only what has been asked so far, so that training has its turn. Says if there was any."""
        asked = [self._asked.popleft() for _ in range(len(self._asked))]
        wanted = [(reply, future) for reply, future in asked if future.set_running_or_notify_cancel()]
        readings = self.read_all([reply for reply, _ in wanted])
        for (_, future), reading in zip(wanted, readings, strict=True):
            future.set_result(reading)
        return bool(wanted)

    def read_all(self, replies: Sequence[Reply]) -> list[Reading | Failure]:
        readings: dict[Reply, Reading | Failure] = {}
        for role in sorted({reply.role for reply in replies}):
            own = list(dict.fromkeys(reply for reply in replies if reply.role == role))
            try:
                readings |= self._read(role, own)
            except torch.OutOfMemoryError:
                readings |= dict.fromkeys(own, Failure("the trainer's device ran out of memory"))
            except SCORING_ERRORS as error:  # or it would end the trainer, and again after each restart
                cause = describe_error(error)
                readings |= dict.fromkeys(own, Failure(f"scoring the judge's prompt fails: {cause}"))
        return [readings[reply] for reply in replies]

    def probes(self, role: str) -> Probes | Failure:
        if role not in self._probes:
            self._probes[role] = self._fit(role)
        return self._probes[role]

    def _read(self, role: str, replies: list[Reply]) -> dict[Reply, Reading | Failure]:
        probes = self.probes(role)
        if isinstance(probes, Failure):
            return dict.fromkeys(replies, probes)
        return {
            reply: features if isinstance(features, Failure) else _decide(probes, features)
            for reply, features in zip(replies, self._features(replies), strict=True)
        }

    def _fit(self, role: str) -> Probes | Failure:
        """A model that cannot tell known complaints from other replies gives no verdicts."""
        known = known_replies(role)
        rows = []
        for features in self._features(list(known)):
            if isinstance(features, Failure):
                return features
            rows.append(features)
        probes = {}
        for reading in (Reading.COMPLAINT, Reading.THANKS):
            if reading in known.values():
                is_positive = torch.tensor([own is reading for own in known.values()])
                probes[reading] = Probe.fit(torch.stack(rows), is_positive)
        recall = probes[Reading.COMPLAINT].recall
        if recall < _LEAST_RECALL:
            kind = "complaints" if role == "user" else "errors of tools"
            return Failure(f"the base model is sure of only {recall:.0%} of known {kind}")
        return {reading: probe for reading, probe in probes.items() if probe.recall >= _LEAST_RECALL}

    @torch.no_grad()
    def _features(self, replies: Sequence[Reply]) -> list[torch.Tensor | Failure]:
        found: dict[int, torch.Tensor | Failure] = {}
        questions = {}
        for at, reply in enumerate(replies):
            try:
                question = self._chats.asking(QUESTIONS[reply.role].messages(reply))
                fault = self._scorer.fault(question)
            except InvalidRequest as error:
                fault = describe_error(error)
            if fault:
                found[at] = Failure(f"the base model cannot read the judge's prompt: {fault}")
            else:
                questions[at] = question
        places = list(questions)
        for part in self._scorer.split(list(questions.values())) if questions else ():
            scores = self._scorer.score([questions[places[at]] for at in part], base=True)
            for at, row in zip(part, scores.features.cpu(), strict=True):
                found[places[at]] = row if row.isfinite().all() else Failure("its features are not finite")
        return [found[at] for at in range(len(replies))]


def _decide(probes: Probes, features: torch.Tensor) -> Reading:
    leanings = [reading for reading, probe in probes.items() if probe.leans(features)]
    if not leanings:
        return Reading.NEITHER
    is_clear = len(leanings) == 1 and probes[leanings[0]].is_sure(features)
    return leanings[0] if is_clear else Reading.UNSURE
