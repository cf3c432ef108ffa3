from tests.serving import POLICY, ok, publish


def post_compare(server, **fields):
    body = {} if "inference_id" in fields else {"prompt": "hello world"}
    return server.act("compare", **body | {"seed": 1} | fields)


def compare(server, **fields):
    return ok(post_compare(server, **{"max_tokens": 12} | fields))


def with_versions(server, scorer, count=1):
    """Returns the weights of the last, which is live."""
    for _ in range(count):
        weights = publish(server.policy, scorer)
    server.wait_for_version(weights.version)
    return weights


def collect_version(server, version):
    """As `release.keep` does in time. When that is depends on what the replica last said that it holds."""

    def without(release, _):
        release.stored.remove(version)
        return release

    server.policy.registry.decide(without)


def logged_record(server, inference_id, policy=POLICY):
    own = server.service.policies[policy]
    return own.ledger.look_up(inference_id, own.config.rewards)[0]
