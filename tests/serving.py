"""A replica on a real socket inside the test's process, and versions for it to serve."""

import ssl
import threading
from functools import cached_property

import httpx
import openai
import torch

from liveloop_cli.startup import claim_port, listen
from liveloop_core.config import parse_config
from liveloop_core.redis.connection import connect
from liveloop_core.versions import publishing
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import ComponentWeights, Weights, base_as_parent, read_weights, write_component
from liveloop_proto.v1.version_pb2 import Manifest
from liveloop_server import replica
from liveloop_server.access import Access
from liveloop_server.service import Service
from tests.policies.helpers import NO_END, merged, probes_of, random_weights
from tests.tiny_models import plain_model, reference_logprobs
from tests.waiting import wait_for

POLICY = "tiny"
NO_MODEL = ("control", "workflow")
HELLO = [{"role": "user", "content": "hello world"}]
ENDLESS = {str(token): bias for token, bias in NO_END.items()}
_TLS = ssl.create_default_context()  # each client would take 25 ms to load the system's certificates


class Api:
    """The calls that many tests make."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False, verify=_TLS)

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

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
        if "openai" in vars(self):
            self.openai.close()


class Server(Api):
    def __init__(self, folder, redis_url, store, spool, access=None, others=None, grpc=False, **settings):
        """`others` holds the settings of further policies, by name."""
        policies = {POLICY: settings} | (others or {})
        common = {"kind": "language", "model": str(folder)}
        tables = {
            name: own if own.get("kind") in NO_MODEL else common | own for name, own in policies.items()
        }
        config = parse_config({"policies": tables})
        self._redis = connect(redis_url)
        self.service = Service(config, self._redis, store, spool)
        self.policy = self.service.policies[POLICY]
        listener, self.stop = claim_port("127.0.0.1", 0), threading.Event()
        listen(listener)
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}")
        claim = claim_port("127.0.0.1", 0) if grpc else None
        self.grpc_address = claim and f"127.0.0.1:{claim.getsockname()[1]}"
        arguments = (self.service, access or Access(), listener, self.stop, claim)
        self._thread = threading.Thread(target=replica.serve, args=arguments)
        self._thread.start()
        if grpc:
            self.http.get("/healthz")  # which is answered once gRPC listens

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


def publish(policy, scorer, spoil=lambda manifest: None):
    """Release new weights as a trainer would, and return them. `scorer` has the policy's kind of weights."""
    registry = policy.registry
    before = registry.release()
    version, parent = before.latest + 1, None
    if policy.config.train.lora_rank:
        weights = random_weights(scorer, version)
    else:
        parent = read_weights(
            registry.store, registry.manifest(before.head), scorer.base_tensors
        ).components.get(COMPONENT)
        parent = parent or base_as_parent(scorer.base_tensors(COMPONENT, scorer.dtype), scorer.dtype)
        weights = Weights(version, {COMPONENT: ComponentWeights(nudged(parent.tensors, version))})
    manifest = Manifest(
        instance=policy.name,
        version=version,
        parent=before.head,
        base=scorer.base,
        components={
            COMPONENT: write_component(
                registry.store, policy.name, version, weights.components[COMPONENT], parent
            )
        },
        probes=probes_of(scorer, weights),
    )
    spoil(manifest)
    publishing.publish(registry, policy.replicas, policy.config, lambda *_: manifest)
    return weights


def nudged(tensors, seed):
    """A tenth of each tensor moved by a little."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(tensor):
        chosen = torch.rand(tensor.shape, generator=generator) < 0.1
        return (tensor + 0.02 * chosen * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)

    return {name: nudge(tensors[name]) for name in sorted(tensors)}


def plain_version(folder, weights):
    """A plain transformers model with a version's weights."""
    component = weights.components[COMPONENT]
    if component.lora is not None:
        return merged(folder, weights)
    model = plain_model(folder)
    assert not model.load_state_dict(component.tensors, strict=False).unexpected_keys
    return model


def largest_gap(inference, model):
    """Between a record, as the admin API shows it, and an independent computation."""
    unused = ("seed", "max_tokens", "stop", "grammar", "ignore_eos")
    sampling = {k: v for k, v in inference["sampling"].items() if k not in unused}
    return max(
        abs(logged - expected)
        for choice in inference["choices"]
        for logged, expected in zip(
            choice["logprobs"],
            reference_logprobs(model, inference["prompt_token_ids"], choice["token_ids"], **sampling),
            strict=True,
        )
    )
