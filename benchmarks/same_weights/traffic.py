"""What users send. Each function plays one round against a real server, and none is more than a batch."""

import random
from dataclasses import dataclass
from typing import Any

from tests.serving import Api, ok
from tests.waiting import wait_for

Json = dict[str, Any]

PATIENCE_SECONDS = 600  # it only keeps a failure from hanging
ANSWERS = 16  # in a round of text
PICTURES = 4
EPISODE_LENGTHS = (3, 4, 5, 6, 7, 8, 9, 10, 5, 7)
LONE_STEPS = 8

_PROMPTS = ("hello world", "yes and no", "the world is", "hello")
_TASKS = ("billing", "billing", "billing", "shipping", "returns")
_EXTREME_REWARD = 1000.0


@dataclass(frozen=True)
class Round:
    server: Api
    policy: str
    version: int  # the newest, which is being served
    number: int
    chance: random.Random

    def model(self, age: int = 0) -> str:
        """What is served, or the version so many before it."""
        return f"{self.policy}@{max(0, self.version - age)}" if age else self.policy

    def wait_until_served(self) -> None:
        def is_served() -> bool:
            status = ok(self.server.http.get(f"/admin/policies/{self.policy}"))
            parts = status["stages"].values() if status["stages"] else [status]
            return all(part["version"] == self.version for part in parts)

        wait_for(is_served, f"the server to swap {self.policy}", PATIENCE_SECONDS)

    def ask(self, age: int = 0, **fields: Any) -> str:
        messages = [{"role": "user", "content": self.chance.choice(_PROMPTS)}]
        usual = {"max_tokens": self.chance.randint(2, 6), "seed": self.chance.getrandbits(32)}
        reply = self.server.chat(model=self.model(age), messages=messages, **usual | fields)
        return str(reply["id"])

    def task(self) -> Json:
        return {"task": self.chance.choice(_TASKS)}

    def reward(self, **item: Any) -> None:
        ok(self.server.reward(**item))

    def rate(self, answer: str, choices: int = 1) -> None:
        for index in range(choices):
            self.reward(id=answer, index=index, value=self.chance.random())


def single_answers(current: Round) -> None:
    """One task and no users, which a single-step update learns from with no first pass."""
    for _ in range(ANSWERS):
        current.rate(current.ask())


def groups(current: Round) -> None:
    """Choices of one request, some under top-k or top-p, and requests with one `group_id`."""
    current.rate(current.ask(n=4, top_k=20, temperature=0.8, metadata=current.task()), choices=4)
    current.rate(current.ask(n=4, top_p=0.9, metadata=current.task()), choices=4)
    current.reward(id=current.ask(n=4, metadata=current.task()), chosen=current.chance.randrange(4))
    metadata = current.task() | {"group_id": f"group-{current.number}", "group_size": 4}
    for _ in range(4):
        current.rate(current.ask(metadata=metadata))


def dominant_user(current: Round) -> None:
    """One user sends half of all rewards, and one of those is extreme."""
    current.rate(current.ask(n=4, user="loud", metadata=current.task()), choices=4)
    current.reward(id=current.ask(user="loud", metadata=current.task()), value=_EXTREME_REWARD)
    for user in ("loud", "loud", "loud", "ann", "bob", "cyd"):
        current.rate(current.ask(user=user, metadata=current.task()))
    current.rate(current.ask(n=3, user="dee", metadata=current.task()), choices=3)
    current.rate(current.ask(n=2, metadata=current.task()), choices=2)


def conversations(current: Round) -> None:
    """Episodes of one to three turns, by several users. Some are cut short, and some answers are old."""
    for number, turns in enumerate((3, 2, 1, 3, 2, 1, 2, 2)):
        episode = f"episode-{current.number}-{number}"
        labels = {"episode_id": episode, "task": ("billing", "shipping")[number % 4 == 0]}
        for turn in range(turns):
            is_last = turn == turns - 1
            ending = {"episode_end": "truncated" if number % 3 == 0 else "true"} if is_last else {}
            current.rate(current.ask(age=number % 3, user=f"user-{number % 5}", metadata=labels | ending))


def old_answers(current: Round) -> None:
    """Half come from earlier versions, as far back as the base model."""
    for age in (0, 0, 0, 0, 1, 1, 2, 5):
        current.rate(current.ask(age, n=2), choices=2)


def mishaps(current: Round) -> None:
    """Of every three rounds, one has equal rewards, and one has only the base model's answers."""
    kind = current.number % 3
    for _ in range(ANSWERS // 4):
        answer = current.ask(age=current.version if kind == 2 else 0, n=4)
        if kind == 1:
            current.reward(id=answer, value=1)
        else:
            current.rate(answer, choices=4)


def options(current: Round) -> None:
    choice = {"choice": ["yes", "no", "hello", "hello world"]}
    for number in range(ANSWERS // 4):
        fields = {
            "structured_outputs": choice,
            "max_tokens": 8,
            "temperature": 2,
            "top_k": (3, 4)[number % 2],
        }
        current.rate(current.ask(n=4, metadata=current.task(), **fields), choices=4)


def corrections(current: Round) -> None:
    """Edits alone, edits beside rewards, and edits of greedy answers. Every third round has only edits."""
    for number in range(ANSWERS):
        is_greedy = number % 8 == 7
        answer = current.ask(
            temperature=0 if is_greedy else 1, user=f"user-{number % 6}", metadata=current.task()
        )
        only_edits = current.number % 3 == 2
        if number % 4 < 3 and not only_edits:
            current.rate(answer)
        if number % 4 > 1 or only_edits:
            current.reward(id=answer, correction=current.chance.choice(_PROMPTS))


def episodes(current: Round, overrides: Any = None, is_endless: bool = False, **opening: Any) -> None:
    """Side by side. Some terminate and some are truncated. `overrides` is an action put in place of some."""
    last: dict[int, Json] = {}
    for number in range(max(EPISODE_LENGTHS) + 1):
        running = [at for at, length in enumerate(EPISODE_LENGTHS) if number <= length]
        steps = []
        for at in running:
            step = _observed(current) | {"episode_id": f"episode-{current.number}-{at}", "step": number}
            step["task"] = ("reach", "push")[at % 4 == 0]
            if number:
                step |= {"state": last[at]["state"], "reward": 1 if is_endless else current.chance.random()}
            else:
                step |= opening
            if overrides is not None and number == 2 and at % 2:
                step["executed_action"] = overrides
            if number == EPISODE_LENGTHS[at]:
                step["truncated" if is_endless or at % 3 == 0 else "terminated"] = True
            steps.append(step)
        # In odd rounds the first steps are of the version before, so a segment ends at the swap.
        age = current.number % 2 if number < 2 else 0
        last = dict(zip(running, _act(current, steps, age), strict=True))


def episodes_and_lone_steps(current: Round, overrides: Any = None, **opening: Any) -> None:
    episodes(current, overrides, **opening)
    for reply in _act(current, [_observed(current) | opening for _ in range(LONE_STEPS)]):
        current.reward(id=reply["id"], value=current.chance.random())


def sometimes_endless(current: Round) -> None:
    """In every third round no episode terminates and all rewards are equal, so only the critic can learn."""
    episodes(current, is_endless=current.number % 3 == 1)


def pictures(current: Round) -> None:
    """Two groups, of two tasks. In odd rounds the second is of the version before."""
    for age, task in ((0, "wall"), (current.number % 2, "sky")):
        body = _prompted(current, age) | {"n": PICTURES // 2, "user": task, "metadata": {"task": task}}
        current.rate(ok(current.server.http.post("/v1/images/generations", json=body))["id"], PICTURES // 2)


def one_group_of_pictures(current: Round) -> None:
    body = _prompted(current) | {"n": PICTURES}
    current.rate(ok(current.server.http.post("/v1/images/generations", json=body))["id"], PICTURES)


def videos(current: Round) -> None:
    http = current.server.http
    job = ok(http.post("/v1/videos", json=_prompted(current) | {"n": PICTURES}))["id"]
    wait_for(
        lambda: ok(http.get(f"/v1/videos/{job}"))["status"] == "completed", "the videos", PATIENCE_SECONDS
    )
    current.rate(job, PICTURES)


def _prompted(current: Round, age: int = 0) -> Json:
    prompt = current.chance.choice(("a red wall", "a blue sky"))
    return {"model": current.model(age), "prompt": prompt, "seed": current.chance.getrandbits(32)}


def _observed(current: Round) -> Json:
    return {"observation": [current.chance.gauss(1, 2) for _ in range(3)]}


def _act(current: Round, steps: list[Json], age: int = 0) -> list[Json]:
    reply = current.server.http.post(f"/v1/policies/{current.model(age)}/act", json={"steps": steps})
    replies: list[Json] = ok(reply)["steps"]
    assert not any(each.get("error") for each in replies), replies
    return replies
