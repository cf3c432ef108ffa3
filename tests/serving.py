"""A replica on a real socket inside the test's process, and versions for it to serve."""

import threading

import httpx
import openai

from liveloop_cli.startup import claim_port, listen
from liveloop_core import release as releases
from liveloop_core.config import ReleaseConfig, parse_config
from liveloop_core.connection import connect
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import write_component
from liveloop_proto.v1.version_pb2 import Manifest
from liveloop_server import replica
from liveloop_server.access import Access
from liveloop_server.service import Service
from tests.policies.helpers import NO_END, probes_of, random_weights
from tests.tiny_models import reference_logprobs
from tests.waiting import wait_for

POLICY = "tiny"
HELLO = [{"role": "user", "content": "hello world"}]
ENDLESS = {str(token): bias for token, bias in NO_END.items()}


class Api:
    """The calls that many tests make."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def post_chat(self, **fields):
        body = {"model": POLICY, "messages": HELLO, "max_tokens": 4} | fields
        return self.http.post("/v1/chat/completions", json=body)

    def chat(self, **fields):
        return ok(self.post_chat(**fields))

    def reward(self, **item):
        return self.http.post("/v1/rewards", json=item)

    def status(self):
        return ok(self.http.get(f"/admin/policies/{POLICY}"))

    def books(self):
        return self.status()["inferences"]

    def versions(self):
        return ok(self.http.get(f"/admin/policies/{POLICY}/versions"))["versions"]

    def inference(self, inference_id):
        return ok(self.http.get(f"/admin/inferences/{inference_id}"))

    def act(self, action, **body):
        return self.http.post(f"/admin/policies/{POLICY}/{action}", json=body)

    def is_ready(self):
        try:
            return self.http.get("/readyz").is_success
        except httpx.TransportError:
            return False

    def wait_for_version(self, version):
        wait_for(lambda: self.status()["version"] == version, f"version {version}")

    def close(self):
        self.http.close()
        self.openai.close()


class Server(Api):
    def __init__(self, folder, redis_url, store, spool, access=None, **settings):
        config = parse_config({"policies": {POLICY: {"kind": "language", "model": str(folder)} | settings}})
        self._redis = connect(redis_url)
        self.service = Service(config, self._redis, store, spool)
        self.policy = self.service.policies[POLICY]
        listener, self.stop = claim_port("127.0.0.1", 0), threading.Event()
        listen(listener)
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}")
        arguments = (self.service, access or Access(), listener, self.stop)
        self._thread = threading.Thread(target=replica.serve, args=arguments)
        self._thread.start()

    def close(self):
        if not self.http.is_closed:
            super().close()
            self.stop.set()
            self._thread.join()
            self.service.close()
            self._redis.close()


def ok(response):
    assert response.is_success, response.text
    return response.json()


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]


def publish(registry, scorer, spoil=lambda manifest: None):
    """Release random weights as a trainer would, and return them."""
    before = registry.release()
    weights = random_weights(scorer, before.latest + 1)
    component = write_component(
        registry.store, registry.instance, weights.version, weights.components[COMPONENT]
    )
    manifest = Manifest(
        instance=registry.instance,
        version=weights.version,
        parent=before.head,
        base=scorer.base,
        components={COMPONENT: component},
        probes=probes_of(scorer, weights),
    )
    spoil(manifest)

    def commit(release, change):
        registry.add(change, manifest)
        return releases.publish(release, manifest.version, ReleaseConfig())

    registry.decide(commit)
    return weights


def largest_gap(inference, model):
    """Between a record, as the admin API shows it, and an independent computation."""
    sampling = {k: v for k, v in inference["sampling"].items() if k not in ("seed", "max_tokens", "stop")}
    return max(
        abs(logged - expected)
        for choice in inference["choices"]
        for logged, expected in zip(
            choice["logprobs"],
            reference_logprobs(model, inference["prompt_token_ids"], choice["token_ids"], **sampling),
            strict=True,
        )
    )
