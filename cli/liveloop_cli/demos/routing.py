"""The chat demo's task: route a support message to its queue."""

import random
import tomllib
from dataclasses import dataclass
from importlib import resources
from statistics import fmean

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUEUES = ("billing", "shipping", "technical")
MAX_TOKENS = 3

# Without example turns the model almost never names a queue, so there would be no reward to learn from.
INTRODUCTION = [
    {"role": "system", "content": "Route each message to a queue: billing, shipping or technical."},
    {"role": "user", "content": "I was charged too much."},
    {"role": "assistant", "content": "billing"},
    {"role": "user", "content": "My package was not delivered."},
    {"role": "assistant", "content": "shipping"},
    {"role": "user", "content": "The app gives an error."},
    {"role": "assistant", "content": "technical"},
]
_MESSAGES = tomllib.loads((resources.files(__package__) / "support_messages.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Ticket:
    text: str
    queue: str

    @property
    def messages(self) -> list[dict[str, str]]:
        return [*INTRODUCTION, {"role": "user", "content": self.text}]

    def is_routed_by(self, answer: str) -> bool:
        return answer.strip().lower() == self.queue

    def reward(self, answer: str) -> float:
        if self.is_routed_by(answer):
            return 1.0
        if [queue for queue in QUEUES if queue in answer.lower()] == [self.queue]:
            return 0.5
        return 0.1 if answer.strip().lower() in QUEUES else 0.0


def accuracy(tickets: list[Ticket], answers: list[str]) -> float:
    return fmean(map(Ticket.is_routed_by, tickets, answers))


def random_ticket(chance: random.Random) -> Ticket:
    queue = chance.choice(QUEUES)
    slots = {name: chance.choice(values) for name, values in _MESSAGES["slots"].items()}
    return Ticket(chance.choice(_MESSAGES["traffic"][queue]).format(**slots), queue)


def held_out_tickets() -> list[Ticket]:
    return [Ticket(text, queue) for queue in QUEUES for text in _MESSAGES["held_out"][queue]]
