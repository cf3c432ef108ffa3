from concurrent.futures import ThreadPoolExecutor

from tests.policies.helpers import merged
from tests.serving import POLICY, largest_gap, ok, publish
from tests.tiny_models import build_tiny_model, plain_model


def test_lora_policies_on_one_base_share_it_and_keep_their_own_versions(
    start_server, probing_scorer, folder, reference, tmp_path
):
    foreign = build_tiny_model(tmp_path / "foreign", seed=1)
    others = {
        "twin": {"train": {"lora_rank": 4}},
        "whole": {"train": {"lora_rank": 0}},
        "foreign": {"model": str(foreign)},
    }
    server = start_server(others=others)
    policies = server.service.policies
    engine = server.policy.sampler._engine
    assert policies["twin"].sampler._engine._engine is engine
    assert engine not in (policies["whole"].sampler._engine, policies["foreign"].sampler._engine)

    models = {
        POLICY: merged(folder, publish(server.policy, probing_scorer)),
        "whole": reference,
        "foreign": plain_model(foreign),
    }
    publish(policies["twin"], probing_scorer)
    models["twin"] = merged(folder, publish(policies["twin"], probing_scorer))
    for policy in policies.values():
        policy.follower.sync()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda name: server.chat(model=name, max_tokens=20), [*models] * 4))
    for answer in answers:
        assert largest_gap(server.inference(answer["id"]), models[answer["model"]]) < 1e-4
    assert ok(server.http.post("/admin/policies/twin/rollback"))["version"] == 1
    assert [
        status["inferences"]["logged"] for status in ok(server.http.get("/admin/policies"))["policies"]
    ] == [4] * 4
    assert largest_gap(server.inference(server.chat()["id"]), models[POLICY]) < 1e-4
