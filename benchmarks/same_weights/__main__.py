"""Train every algorithm in this checkout and in another, from the same records, and compare the results.

One server makes the records, under the versions that this checkout's trainer has just published. What it
would append to its log is appended to both trainers' logs. The exit status is 1 unless every case passes.
"""

import argparse
import json
import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.same_weights.cases import UPDATES, Case, make_cases
from benchmarks.same_weights.side import Side
from benchmarks.same_weights.traffic import Json, Round
from liveloop_core.log.files import files_of
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.writer import Verdict
from liveloop_policies.critic import CRITIC
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.outbox import Outbox
from tests.redis_server import RedisServer
from tests.serving import Api, Server
from tests.waiting import wait_for

HERE = Path(__file__).resolve().parents[2]
MAX_ROUNDS = 4 * UPDATES
SHOWN_DIFFERENCES = 8  # of a case


class Tape:
    """What the server would send to its log, kept for both sides to be given."""

    def __init__(self) -> None:
        self.by_policy = defaultdict[str, list[Record | Reward]](list)

    def send(self, items: Sequence[tuple[str, Record | Reward]]) -> Future[list[Verdict]]:
        for policy, item in items:
            self.by_policy[policy].append(item)
        written = Future[list[Verdict]]()
        written.set_result([Verdict.ACCEPTED] * len(items))
        return written


@dataclass
class Findings:
    tensors: list[str] = field(default_factory=list)  # differences in weights or the optimiser's state
    others: list[str] = field(default_factory=list)  # in reports, fates, advantages or lineage
    moved: int = 0  # the updates that changed the policy
    met: set[str] = field(default_factory=set)  # fates and reasons to stop, beside the usual ones

    def passes(self, case: Case) -> bool:
        is_as_expected = bool(self.tensors) if case.changes_a_reward else not (self.tensors or self.others)
        return is_as_expected and self.moved >= UPDATES


@dataclass(frozen=True)
class Comparison:
    server: Api
    tape: Tape
    ours: Side
    theirs: Side

    def run(self, case: Case) -> Findings:
        findings = Findings()
        if case.teacher:
            self._play(case, next(iter(case.teacher)), number=0)
            self.ours.wait_for_version(case.name, UPDATES)
            self.theirs.wait_for_version(case.name, UPDATES)
        for number in range(MAX_ROUNDS):
            if self._moves(case) >= UPDATES:
                break
            ids = self._play(case, case.name, number)
            for policy in {case.name, *case.trained}:
                outcomes = (side.outcomes(policy, ids) for side in (self.ours, self.theirs))
                findings.others += _differences(*outcomes, f"{policy}, round {number}")

        for policy in case.trained:
            latest = [side.latest(policy) for side in (self.ours, self.theirs)]
            findings.tensors += _differences(*latest, f"the newest version of {policy}")
            for version in range(1, min(latest) + 1):
                name = f"{policy}@{version}"
                tensors = (side.tensors(policy, version) for side in (self.ours, self.theirs))
                findings.tensors += _differences(*tensors, name)
                accounts = [side.account(policy, version) for side in (self.ours, self.theirs)]
                findings.others += _differences(*accounts, name)
                findings.met.add(accounts[0]["report"].get("stop_reason", "critic only"))
        findings.moved = self._moves(case)
        findings.met.update(self.ours.other_fates(case.name))
        findings.met.discard("completed")
        return findings

    def _play(self, case: Case, policy: str, number: int) -> list[str]:
        """One round, until both trainers have done all that they can with it. Returns its records' ids."""
        version = self.ours.latest(case.trained[0]) if policy == case.name else 0
        current = Round(self.server, policy, version, number, random.Random(f"{case.name} {number}"))
        current.wait_until_served()
        case.play(current)
        records, rewards = self._take_tape(case, policy)
        sides = (self.ours, self.theirs)
        for side in sides:
            side.append(policy, records)
        # Rewards wait for that, or the order of the queue would depend on how the join cut up its reads.
        for side in sides:
            side.wait_until_joined(policy)
        # A greedy answer that is corrected may be queued before the others or among them, so it comes after.
        sampled = [reward for reward in rewards if not _is_for_greedy_answer(reward)]
        greedy = [reward for reward in rewards if _is_for_greedy_answer(reward)]
        for some in (sampled, greedy) if greedy else (sampled,):
            self.ours.append(policy, some)
            self.theirs.append(policy, _with_one_changed(some) if case.changes_a_reward else some)
            for side in sides:
                side.wait_until_idle(policy, case.tables[policy]["train"]["batch_size"])
        for side in sides:
            for trained in case.trained:
                side.tensors(trained, side.latest(trained))  # while its shards are in the store
        return [record.id for record in records]

    def _take_tape(self, case: Case, policy: str) -> tuple[list[Record], list[Reward]]:
        items = self.tape.by_policy.pop(policy)
        records = [item for item in items if isinstance(item, Record)]
        rewards = [item for item in items if isinstance(item, Reward)]
        for record in records:
            for path in files_of(record):
                self.theirs.store.write(path, self.ours.store.read(path), durably=False)
            if not case.logs_values:
                for output in record.outputs:
                    output.ClearField("values")
        return records, rewards

    def _moves(self, case: Case) -> int:
        return min(
            sum(self._has_moved(policy, version + 1) for version in range(self.ours.latest(policy)))
            for policy in case.trained
        )

    def _has_moved(self, policy: str, version: int) -> bool:
        """Two trainers that did nothing would agree too."""
        before, after = (self.ours.tensors(policy, at)["weights"] for at in (version - 1, version))
        is_new = any(files != before.get(name) for name, files in after.items() if name != CRITIC)
        report = self.ours.account(policy, version)["report"]
        return is_new and any(report.get("grad_norms", [])) and report["kl"] > 0


def _is_for_greedy_answer(reward: Reward) -> bool:
    parsed = InferenceId.parse(reward.inference_id)
    return parsed is not None and parsed.greedy


def _with_one_changed(rewards: list[Reward]) -> list[Reward]:
    changed = deepcopy(rewards)
    changed[0].slots[0].value += 0.001
    return changed


def _differences(ours: Any, theirs: Any, where: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for name in ours | theirs:
            yield from _differences(ours.get(name, "absent"), theirs.get(name, "absent"), f"{where}: {name}")
    elif ours != theirs:
        yield f"{where} is {str(ours)[:100]} here, and {str(theirs)[:100]} there"


def _toml_lines(table: Json, prefix: str) -> Iterator[str]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _toml_lines(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name} = {json.dumps(value)}"


def _start(stack: ExitStack, folder: Path, against: Path, cases: list[Case], ranks: int) -> Comparison:
    tables = {name: table for case in cases for name, table in case.tables.items()}
    config = folder / "liveloop.toml"
    config.write_text("\n".join(_toml_lines(tables, "policies")))
    sides = []
    for name, checkout in (("ours", HERE), ("theirs", against)):
        (folder / name).mkdir()
        redis = stack.enter_context(RedisServer(folder / name / "redis"))
        side = Side(checkout, folder / name, redis.url)
        stack.enter_context(side.training(config, ranks))
        sides.append(side)
    ours, theirs = sides

    tape = Tape()
    stack.enter_context(patch.object(Outbox, "send", tape.send))
    server = Server(folder / "llama", ours.redis_url, ours.store, folder / "spool", others=tables)
    stack.enter_context(closing(server))
    wait_for(server.is_ready, "the server")
    for side in sides:
        side.wait_until_training(list(tables))
    return Comparison(server, tape, ours, theirs)


def _show(case: Case, ranks: int, findings: Findings) -> None:
    tensors = "differ" if findings.tensors else "identical"
    others = "differ" if findings.others else "identical"
    verdict = "pass" if findings.passes(case) else "FAIL"
    cells = [case.name, ranks, findings.moved, ", ".join(sorted(findings.met)), tensors, others, verdict]
    print("", *cells, "", sep="|", flush=True)
    if not findings.passes(case):
        for difference in [*findings.tensors[:SHOWN_DIFFERENCES], *findings.others[:SHOWN_DIFFERENCES]]:
            print(f"    {difference}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("--ranks", type=int, nargs="+", choices=(1, 2), default=[1, 2])
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases in whose names it is found")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # the models are tiny, and the trainers need the cores

    print("|case|ranks|updates that moved|also met|weights and optimiser|reports and fates||")
    print("|---|---|---|---|---|---|---|")
    passed = []
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            cases = [case for case in make_cases(Path(folder), ranks) if re.search(arguments.only, case.name)]
            if not cases:
                continue
            # Side by side, since a case mostly waits. The pool ends last, when nothing is left to wait for.
            pool = stack.enter_context(ThreadPoolExecutor(len(cases)))
            comparison = _start(stack, Path(folder), arguments.against.resolve(), cases, ranks)
            runs = {case.name: pool.submit(comparison.run, case) for case in cases if not case.runs_last}
            for case in sorted(cases, key=lambda case: case.runs_last):
                findings = comparison.run(case) if case.runs_last else runs[case.name].result()
                _show(case, ranks, findings)
                passed.append(findings.passes(case))
    print(f"\n{sum(passed)} of {len(passed)} cases pass")
    raise SystemExit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
