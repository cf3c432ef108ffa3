"""The dashboard's files, and the routes that exist for it."""

from liveloop import Client
from liveloop_core.redis.keys import Keys
from liveloop_server import recent
from tests.control.arena import BOX
from tests.serving import POLICY, ok, refusal

CONTROL = {"kind": "control", "observation_space": BOX, "action_space": {"type": "discrete", "n": 2}}


def listed(server, **asked):
    return ok(server.http.get(f"/admin/policies/{POLICY}/inferences", params=asked))["inferences"]


def test_text_is_listed_newest_first_and_cut_to_size(server, monkeypatch):
    assert listed(server) == []
    first = server.chat(user="ann", metadata={"task": "greeting"})
    ok(server.reward(id=first["id"], value=0.5))
    server.chat(metadata={"capture": "false"})
    server.policy.client.xadd(Keys(POLICY).records, {"batch": b"damaged"})
    many = server.chat(n=6, messages=[{"role": "user", "content": "start " + "é" * 40 + " end"}])
    newest, oldest = listed(server)
    assert (newest["id"], newest["n"], len(newest["choices"])) == (many["id"], 6, 4)
    assert (oldest["input"], oldest["user"]) == ("user\nhello world\nassistant\n", "ann")
    (choice,) = oldest["choices"]
    assert (choice["text"], choice["reward"]) == (first["choices"][0]["message"]["content"], 0.5)
    assert listed(server, limit=1) == [newest]

    monkeypatch.setattr(recent, "MAX_CHARACTERS", 17)
    monkeypatch.setattr("liveloop_server.explore.finding.MAX_BYTES_READ", 1)
    assert [own["input"] for own in listed(server)] == ["\u2026éé end\nassistant\n"]

    def content(inference_id, index=0):
        return server.http.get(f"/admin/inferences/{inference_id}/content", params={"index": index})

    assert "no picture" in refusal(content(first["id"]), 404)["message"]
    assert refusal(content(first["id"], 1), 400)["param"] == "index"
    assert "no such inference" in refusal(content("nonsense"), 404)["message"]


def test_steps_are_listed_one_by_one(start_server):
    server = start_server(**CONTROL)

    def act(*steps):
        return ok(server.http.post(f"/v1/policies/{POLICY}/act", json={"steps": steps}))["steps"]

    (lone,) = act({"observation": [0, 0, 1]})
    a, b = act(*({"episode_id": name, "step": 0, "observation": [0.1, 0, 0]} for name in "ab"))
    act({"episode_id": "a", "step": 1, "observation": [0, 0, 0], "reward": 1, "terminated": True})
    with Client(server.url) as client:
        client.reward(lone["id"], 2.0)
    found = listed(server)
    assert [own["id"] for own in found] == [b["id"], a["id"], lone["id"]]
    assert (found[0]["input"], found[0]["episode_id"], found[0]["step"]) == ("[0.1, 0, 0]", "b", 0)
    assert [found[0]["choices"][0]["text"], found[2]["choices"][0]["reward"]] == [str(b["action"]), 2]


def test_only_the_pages_own_files_are_served(start_server):
    server = start_server(**CONTROL)
    for path, media_type in {"/": "text/html", "/dashboard/main.js": "text/javascript"}.items():
        headers = server.http.get(path).headers
        assert headers["content-type"].startswith(media_type)
        for rule in ("frame-ancestors 'none'", "require-trusted-types-for 'script'", "trusted-types 'none'"):
            assert rule in headers["content-security-policy"]
    for name in ("routes.py", "..%2Froutes.py", "index.html"):
        refusal(server.http.get(f"/dashboard/{name}"), 404)
