"""Records of any text, and the list as a client reads it."""

from liveloop_core.archive.archive import Archive
from liveloop_core.config import ArchiveConfig
from liveloop_core.log.ids import InferenceId
from liveloop_core.units import now_ms
from liveloop_policies.contents import Contents
from liveloop_policies.language.composing import text_output
from liveloop_proto.v1.record_pb2 import Context, LanguageInput, Record
from liveloop_server.explore import searcher
from tests.archive.helpers import take_lease
from tests.serving import POLICY, ok

LIST = f"/admin/policies/{POLICY}/inferences"


def record_of(server, prompt, answers=("fine",), created_ms=None, version=0, **context):
    def tokens(text):
        return server.policy.tokenizer.encode(text, add_special_tokens=False)

    created_ms = created_ms or now_ms()
    return Record(
        id=str(InferenceId(POLICY, len(answers), created_ms=created_ms)),
        policy=POLICY,
        created_ms=created_ms,
        version=version,
        context=Context(**context),
        language=LanguageInput(prompt_token_ids=tokens(prompt)),
        outputs=[text_output(tokens(answer)) for answer in answers],
    )


def archive_of(server, **settings):
    policy = server.policy
    lease = take_lease(policy.client, POLICY)
    return Archive(lease, policy.registry.store, ArchiveConfig(**settings), Contents(policy.tokenizer))


def search_apart(monkeypatch):
    """As for a large log, but at a priority that a busy machine does not starve."""
    monkeypatch.setattr(searcher, "LARGE_LOG", -1)
    monkeypatch.setattr(searcher, "NICENESS", 1)


def pages(server, **asked):
    cursor = None
    while True:
        page = ok(server.http.get(LIST, params=asked | {"cursor": cursor}))
        yield page
        cursor = page["next_cursor"]
        if cursor is None:
            return


def listed(server, **asked):
    return [item for page in pages(server, **asked) for item in page["inferences"]]


def ids(server, **asked):
    return [item["id"] for item in listed(server, **asked)]


def post_review(server, inference_id, **body):
    return server.http.post(f"/admin/inferences/{inference_id}/review", json=body)


def forget_log(server):
    """As its retention does."""
    client = server.policy.client
    prefix = f"liveloop:v1:{{{server.policy.name}}}:"
    client.xtrim(prefix + "records", maxlen=0, approximate=False)
    client.delete(*client.keys(prefix + "inference:*"))
