"""Seconds to 85% on the demo's held-out messages, beside TRL's GRPOTrainer.

The clock runs from the start of the processes, and through every check of the accuracy. Each side has all the
cores. A run that has not got there by --limit counts as having got there then, and `reached` says so.
"""

import asyncio
import random
import time
from argparse import Namespace
from functools import partial

from benchmarks.peers.grpo import Job, grpo
from benchmarks.peers.pairs import Figures, Report, cores, parser_for
from benchmarks.peers.servers import liveloop_up
from liveloop import AsyncClient
from liveloop_cli.demos import chat, routing

GOAL = 0.85
_OPTIONS = {"max_tokens": routing.MAX_TOKENS, "shared_messages": len(routing.INTRODUCTION)}


def outcome(name: str, began: float, samples: int, accuracy: float) -> Figures:
    seconds = time.monotonic() - began
    print(f"  {name}: {accuracy:.0%} after {samples} samples and {seconds:.0f} s", flush=True)
    return {"seconds": seconds, "samples": samples, "accuracy": accuracy, "reached": float(accuracy >= GOAL)}


async def serve_batch(client: AsyncClient, chance: random.Random, deadline: float) -> int:
    """Returns the version that its users got. They stay a batch ahead, so that both cores work."""

    async def visit(ticket: routing.Ticket, seed: int, delay: float) -> int:
        answer = await client.chat(chat.POLICY, ticket.messages, seed=seed, **_OPTIONS)
        await asyncio.sleep(delay)
        await client.reward(answer.id, ticket.reward(answer.text))
        return answer.policy_version

    while time.monotonic() < deadline:
        status = await client.status(chat.POLICY)
        is_current = status["version"] == status["latest_version"]
        if is_current and status["inferences"]["waiting"] < 2 * chat.BATCH_SIZE:
            break
        await asyncio.sleep(0.1)
    tickets = [routing.random_ticket(chance) for _ in range(chat.BATCH_SIZE)]
    visits = (visit(ticket, chance.getrandbits(48), chance.uniform(0.1, 1)) for ticket in tickets)
    return max(await asyncio.gather(*visits))


async def held_out_accuracy(client: AsyncClient, version: int) -> float:
    tickets = routing.held_out_tickets()
    options = _OPTIONS | {"temperature": 0, "metadata": {"capture": False}}
    asked = (client.chat(f"{chat.POLICY}@{version}", ticket.messages, **options) for ticket in tickets)
    return routing.accuracy(tickets, [answer.text for answer in await asyncio.gather(*asked)])


def ours(arguments: Namespace, seed: int) -> Figures:
    async def learn(url: str) -> Figures:
        chance = random.Random(seed)
        samples = 0
        async with AsyncClient(url) as client:
            while True:
                for _ in range(arguments.check_every):
                    version = await serve_batch(client, chance, began + arguments.limit)
                    samples += chat.BATCH_SIZE
                figures = outcome("liveloop", began, samples, await held_out_accuracy(client, version))
                if figures["reached"] or figures["seconds"] > arguments.limit:
                    return figures

    began = time.monotonic()
    with liveloop_up(chat.config(arguments.model, "transformers", seed)) as server:
        return asyncio.run(learn(server.url))


def theirs(arguments: Namespace, seed: int) -> Figures:
    began, samples = time.monotonic(), 0
    job = Job(arguments.model, seed, group_size=arguments.group_size, entropy_bonus=arguments.entropy_bonus)
    with grpo(job, cores()) as trainer:
        while True:
            for _ in range(arguments.check_every):
                trainer.ask("step")
                samples += job.batch_size
            figures = outcome("TRL", began, samples, trainer.ask("evaluate")["accuracy"])
            if figures["reached"] or figures["seconds"] > arguments.limit:
                return figures


def main() -> None:
    parser = parser_for(__doc__, pairs=3)
    parser.add_argument("--model", default=routing.MODEL)
    parser.add_argument("--check-every", type=int, default=6, help="batches")
    parser.add_argument("--group-size", type=int, default=4, help="TRL's answers to one prompt")
    parser.add_argument("--entropy-bonus", type=float, default=chat.ENTROPY_BONUS, help="TRL's")
    parser.add_argument("--limit", type=float, default=900, help="seconds")
    report = Report(arguments := parser.parse_args())
    report.compare("to 85% held-out", partial(ours, arguments), partial(theirs, arguments))


if __name__ == "__main__":
    main()
