"""A shop's clerk with one tool, who hears only whether the final answer was right.

    liveloop up examples/agent/liveloop.toml
    python examples/agent/agent.py

A customer asks which shelf holds an item. Only the right department knows, and the shelves change with every
customer, so the clerk has to learn both whom to ask and to pass on what the tool said.
"""

import argparse
import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any, NamedTuple

from openai import OpenAI

from liveloop import Client

POLICY = "clerk"
MAX_LOOKUPS = 2
CUSTOMERS = 12  # at a time
SHELVES = ["red", "green", "blue", "white"]
# The last two items of each department are kept for the test, and never trained on.
STOCK = {
    "fruit": ["apples", "bananas", "lemons", "grapes", "pears", "cherries", "oranges", "peaches"],
    "tools": ["hammers", "drills", "saws", "wrenches", "pliers", "shovels", "screwdrivers", "chisels"],
    "clothes": ["shirts", "socks", "jackets", "hats", "trousers", "scarves", "dresses", "sweaters"],
    "pets": ["puppies", "kittens", "parrots", "hamsters", "rabbits", "turtles", "dogs", "cats"],
}
TOOL: Any = {
    "type": "function",
    "function": {
        "name": "ask",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"department": {"enum": list(STOCK)}},
            "required": ["department"],
            "additionalProperties": False,
        },
    },
}


class Visit(NamedTuple):
    episode: str
    turns: int
    is_right: bool


def serve_customer(openai: OpenAI, policy: str, seed: int, is_test: bool) -> Visit:
    chance, episode = random.Random(seed), uuid.uuid4().hex
    department, shelf = chance.choice(list(STOCK)), chance.choice(SHELVES)
    item = chance.choice(STOCK[department][-2:] if is_test else STOCK[department][:-2])
    messages: list[Any] = [{"role": "user", "content": f"Which shelf has {item}?"}]

    def take_turn(**options: Any) -> Any:
        metadata = {"capture": "false"} if is_test else {"episode_id": episode}
        reply = openai.chat.completions.create(
            model=policy,
            messages=messages,
            tools=[TOOL],
            metadata=metadata,
            seed=chance.getrandbits(48),
            **options,
        )
        return reply.choices[0].message

    for _ in range(MAX_LOOKUPS):
        message = take_turn(tool_choice={"type": "function", "function": {"name": "ask"}})
        call = message.tool_calls[0]
        is_found = json.loads(call.function.arguments)["department"] == department
        result = f"{shelf} shelf" if is_found else "not here"
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        if is_found:
            break
    answer = take_turn(tool_choice="none", extra_body={"structured_outputs": {"choice": SHELVES}})
    return Visit(episode, len(messages) // 2 + 1, answer.content == shelf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--policy", default=POLICY)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--test-customers", type=int, default=96)
    parser.add_argument("--shuffle-rewards", action="store_true", help="the control: it should learn nothing")
    arguments = parser.parse_args()
    openai, liveloop = OpenAI(base_url=f"{arguments.url}/v1", api_key="unused"), Client(arguments.url)
    policy, chance = arguments.policy, random.Random(0)

    def visits(seeds: range, is_test: bool) -> list[Visit]:
        with ThreadPoolExecutor(2 * CUSTOMERS) as pool:
            return list(pool.map(lambda seed: serve_customer(openai, policy, seed, is_test), seeds))

    def show(label: str, served: list[Visit]) -> None:
        right, turns = fmean(v.is_right for v in served), fmean(v.turns for v in served)
        print(f"{label}: {right:.0%} right, in {turns:.1f} turns", flush=True)

    tests = range(arguments.test_customers)
    show("new items, before", visits(tests, is_test=True))
    for number in range(1, arguments.rounds + 1):
        served = visits(range(1000 * number, 1000 * number + CUSTOMERS), is_test=False)
        values = [float(visit.is_right) for visit in served]
        if arguments.shuffle_rewards:
            chance.shuffle(values)
        for visit, value in zip(served, values, strict=True):
            liveloop.reward_episode(policy, visit.episode, value)
        show(f"round {number}", served)
        while liveloop.status(policy)["inferences"]["waiting"] >= 5 * CUSTOMERS:  # let the trainer keep up
            time.sleep(0.2)
    show("new items, after", visits(tests, is_test=True))


if __name__ == "__main__":
    main()
