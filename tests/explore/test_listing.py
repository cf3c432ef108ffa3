"""The log and the archive as one list, held against a slow reference."""

import base64
import json
import random
import unicodedata
from dataclasses import dataclass

import numpy as np
import pytest

from liveloop_core.archive.examples import Example
from liveloop_core.archive.filters import fold
from liveloop_core.archive.index import Texts
from liveloop_core.log.writer import Log
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_core.privacy.tombstones import add_tombstone
from liveloop_core.redis.keys import Keys
from liveloop_core.units import now_ms
from liveloop_core.versions.store import Store
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_server.explore import pacing
from tests.explore.helpers import LIST, archive_of, forget_log, ids, listed, pages, record_of, search_apart
from tests.serving import POLICY, ok, refusal

KEYS = Keys(POLICY)
WORDS = [
    "Straße",
    "ΟΔΟΣ",
    "café",
    "cafe\u0301",
    "退款申请",
    "100%",
    "a.*b",
    "Refund",
    "order",
    "x_y",
    "the",
    "late",
]
SEARCHES = [
    "STRASSE",
    "οδος",
    "CAFÉ",
    "款申",
    "0%",
    ".*",
    "fund ord",
    "the late",
    "_",
    "e",
    "absent",
    "%",
    "a.b",
]


@dataclass
class Row:
    """A choice, as the list should know it."""

    record: object
    index: int
    texts: list
    metadata: dict
    reward: float | None
    fate: str
    trained_into: int | None


def populate(server, chance):
    """Inferences in the log, in the archive, and in both with other feedback. Returns the truth."""
    client = server.policy.client
    began_ms = now_ms()
    truth, archived = [], []

    def text():
        return " ".join(chance.sample(WORDS, 2))

    for _ in range(40):
        place = chance.choice(["log", "archive", "archive", "both"])
        prompt = text()
        answers = [text() for _ in range(chance.choice([1, 1, 3]))]
        metadata = chance.choice([{}, {"prompt": "v1"}, {"prompt": "v2", "beta": True}, {"prompt": 2}])
        record = record_of(
            server,
            prompt,
            answers,
            began_ms - 1000 * chance.randrange(20),  # many share a time
            chance.randrange(2),
            task=chance.choice(["", "billing", "tech"]),
            user=chance.choice(["ada", "bob", "bob", "gone"]),
            metadata=json.dumps(metadata) if metadata else "",
        )
        if place != "archive":
            Log(client).append([(POLICY, record)])
        for index, answer in enumerate(answers):
            reward = chance.choice([None, 0.0, 0.0, 1.0, chance.uniform(-1, 1)])
            correction = text() if reward is None or chance.random() < 0.2 else None
            feedback = text() if chance.random() < 0.2 else None
            fate, into = chance.choice([("trained", 1), ("trained", 2), ("limited", None), ("", None)])
            if place == "archive":
                said = {"reward": reward, "correction": correction, "feedback": feedback}
                archived.append(Example(record=record, choice=index, fate=fate, trained_into=into, **said))
            else:
                fate, into = "waiting", None
                slots = [Slot(index=index, name="reward", value=reward)] if reward is not None else []
                slots += [Slot(index=index, name="reward", text=feedback)] if feedback else []
                slots += [Slot(index=index, correction=correction)] if correction else []
                Log(client).append([(POLICY, Reward(inference_id=record.id, received_us=1, slots=slots))])
            if place == "both":
                stale = {"reward": chance.uniform(-2, 2), "correction": "absent", "fate": "trained"}
                archived.append(Example(record=record, choice=index, **stale))
            if record.context.user != "gone":
                texts = [prompt, answer, correction or "", feedback or ""]
                truth.append(Row(record, index, texts, metadata, reward, fate or "waiting", into))
    chance.shuffle(archived)  # so the choices of an inference lie in several files
    archive_of(server).add(archived)
    add_tombstone(client, KEYS, Subject(USER, "gone"), now_ms())
    return truth, began_ms


def reference(truth, asked):
    """Ids, each with the reward that it is sorted by."""

    def plain(text):
        return unicodedata.normalize("NFC", text.casefold())

    def takes(row):
        record = row.record
        own = {"task": record.context.task, "user": record.context.user, "version": record.version}
        own |= {"fate": row.fate, "trained_into": row.trained_into}
        pairs = {f"{key}={json.dumps(value).strip(chr(34))}" for key, value in row.metadata.items()}
        needs_reward = asked["sort"] != "newest" or "min_reward" in asked or "max_reward" in asked
        return (
            all(asked.get(name, value) == value for name, value in own.items())
            and pairs.issuperset(asked.get("metadata", ()))
            and asked.get("since_ms", 0) <= record.created_ms < asked.get("until_ms", 2**62)
            and (row.reward is not None or not needs_reward)
            and asked.get("min_reward", -9) <= (row.reward or 0) <= asked.get("max_reward", 9)
            and any(plain(asked.get("q", "")) in plain(text) for text in row.texts)
        )

    rows = sorted(filter(takes, truth), key=lambda row: (row.record.created_ms, row.record.id[-24:]))[::-1]
    if asked["sort"] != "newest":
        rows.sort(key=lambda row: row.reward if asked["sort"] == "worst" else -row.reward)
    first = {}
    for row in rows:
        first.setdefault(row.record.id, None if asked["sort"] == "newest" else row.reward)
    return list(first.items())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 4))])
def test_any_query_gives_what_a_slow_reference_does(server, monkeypatch, seed):
    if seed % 2:
        search_apart(monkeypatch)
    monkeypatch.setattr("liveloop_core.archive.archive.ROWS_PER_FILE", 16)
    chance = random.Random(seed)
    truth, began_ms = populate(server, chance)
    conditions = {
        "task": ["billing", "tech"],
        "user": ["ada", "gone"],
        "version": [0, 1],
        "fate": ["trained", "waiting"],
        "trained_into": [0, 2],
        "metadata": [["prompt=v1"], ["prompt=2"], ["prompt=v2", "beta=true"]],
        "min_reward": [-0.5, 0],
        "max_reward": [0, 0.5],
        "since_ms": [began_ms - 12_000],
        "until_ms": [began_ms - 5000],
    }
    queries = [{"q": text, "task": "tech"} for text in SEARCHES] + [{}] * 3 + [{"fate": "waiting"}]
    for name in conditions:
        queries += [{own: chance.choice(conditions[own]) for own in (name, chance.choice(list(conditions)))}]
    found = 0
    for number, asked in enumerate(queries):
        asked = asked | {"sort": ("newest", "worst", "best")[(number + seed) % 3]}
        is_in_parts = number % 4 == 0
        monkeypatch.setattr(pacing, "LEAST_STEPS", 12 if is_in_parts else 10_000)
        monkeypatch.setattr(pacing, "SECONDS", 0)
        items = listed(server, limit=chance.choice([7, 30]), **asked)
        shown = [(item["id"], None if asked["sort"] == "newest" else item["reward"]) for item in items]
        assert shown == reference(truth, asked), asked
        found += len(shown)
    assert found > 100


def test_the_index_finds_the_rows_that_have_the_text():
    chance = random.Random(0)
    texts = ["".join(chance.choices("abcdßSé \n.,_退", k=chance.randrange(30))) for _ in range(200)]
    index = Texts.of(texts, np.arange(200, dtype=np.uint16))
    for text in texts:
        start = chance.randrange(len(text) + 1)
        part = fold(text[start : start + chance.randrange(1, 15)]) or "a" * 9000
        assert index.rows_with(part.encode()).tolist() == [
            row for row, own in enumerate(texts) if part in fold(own)
        ]


def test_pages_skip_and_repeat_nothing_while_traffic_comes_and_is_archived(server, monkeypatch):
    log = Log(server.policy.client)

    def serve(count):
        records = [record_of(server, "hello") for _ in range(count)]
        log.append([(POLICY, record) for record in records])
        return records

    slow = record_of(server, "it began first, and was logged last")
    records = [record for _ in range(12) for record in serve(10)] + [slow]
    log.append([(POLICY, slow)])
    seen = []
    for number, page in enumerate(pages(server, limit=13)):
        seen += [item["id"] for item in page["inferences"]]
        if number == 6:
            archive_of(server).add([Example(record=record, reward=1.0) for record in records])
            forget_log(server)
        serve(2)
    assert sorted(seen) == sorted(record.id for record in records)

    # The worst is the oldest of the log, and no page claims to be whole before the scan has come to it.
    oldest, *_ = serve(40)
    log.append(
        [(POLICY, Reward(inference_id=oldest.id, received_us=1, slots=[Slot(name="reward", value=-1)]))]
    )
    monkeypatch.setattr(pacing, "LEAST_STEPS", 1)
    monkeypatch.setattr(pacing, "SECONDS", 0)
    replies = pages(server, sort="worst", limit=1)
    first = next(replies)
    assert (first["inferences"], first["complete"]) == ([], False)
    assert next(page for page in replies if page["complete"])["inferences"][0]["id"] == oldest.id


def test_the_start_of_a_long_conversation_is_found_in_the_log_and_in_the_archive(server):
    record = record_of(server, "My NUMBER is 7f3a. " + "and so on " * 400)
    record.turn.follows = b"an earlier turn"
    Log(server.policy.client).append([(POLICY, record)])
    assert ids(server, q="number is 7F3A") == [record.id]
    archive_of(server).add([Example(record=record, reward=0.0)])
    forget_log(server)
    assert ids(server, q="number is 7F3A") == [record.id]
    assert ids(server, q="7f3a is number") == []
    assert server.inference(record.id)["prompt_text"].startswith("My NUMBER")


def altered(cursor, **fields):
    own = json.loads(base64.urlsafe_b64decode(cursor + "=="))
    return base64.urlsafe_b64encode(json.dumps(own | fields).encode()).decode()


def test_bad_parameters_are_named_and_a_failing_store_is_not_passed_over(server, monkeypatch):
    answers = [server.chat()["id"] for _ in range(2)]
    cursor = ok(server.http.get(LIST, params={"limit": 1, "task": "", "version": ""}))["next_cursor"]
    for name, asked in [
        ("cursor", {"cursor": "nonsense"}),
        ("cursor", {"cursor": "é"}),
        ("cursor", {"cursor": altered(cursor, reward=float("nan"))}),
        ("cursor", {"cursor": altered(cursor, created_ms=2**64)}),
        ("cursor", {"cursor": altered(cursor, nonce=-1)}),
        ("cursor", {"cursor": altered(cursor, entry="1-1\n")}),
        ("cursor", {"cursor": cursor, "sort": "worst"}),
        ("sort", {"sort": "oldest"}),
        ("limit", {"limit": 101}),
        ("min_reward", {"min_reward": "nan"}),
        ("min_reward", {"min_reward": 1, "max_reward": 0}),
        ("metadata", {"metadata": "prompt"}),
        ("q", {"q": "x" * 257}),
        ("colour", {"colour": "red"}),
    ]:
        assert name in refusal(server.http.get(LIST, params=asked), 400)["message"]
    for extreme in ({"created_ms": 0}, {"nonce": 2**64 - 1}, {"entry": "0-0"}, {"entry": "9" * 19 + "-0"}):
        ok(server.http.get(LIST, params={"cursor": altered(cursor, search="unknown", **extreme)}))

    def fail(*_):
        raise OSError("no route to the bucket")

    monkeypatch.setattr(Store, "files", fail)
    assert "store fails" in refusal(server.http.get(LIST, params={"sort": "worst"}), 503)["message"]
    newest = ok(server.http.get(LIST))
    assert ({item["id"] for item in newest["inferences"]}, newest["complete"]) == (set(answers), False)
