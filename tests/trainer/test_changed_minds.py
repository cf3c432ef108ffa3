"""A thumb that is changed after it was trained on, through the real trainer."""

import pytest
import torch

from liveloop_core.log.writer import Log
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import read_weights
from tests.core.helpers import POLICY, reward
from tests.policies.helpers import start_scorer

BATCH = 16


@pytest.mark.parametrize(
    ("algorithm", "flipped", "last_reward"),
    [
        ("reinforce", 1, 1),
        ("reinforce", BATCH // 2, 1),
        ("ppo", 1, 1),
        ("reinforce", 1, 1e12),
        ("auto", 1, 1),
        ("auto", BATCH // 2, 1),
    ],
    ids=["one", "all", "ppo", "beside a wild reward", "fitted", "all fitted"],
)
def test_up_and_then_down_leaves_an_answer_less_likely_than_it_was_before(
    loop, folder, algorithm, flipped, last_reward
):
    train = {"algorithm": algorithm, "batch_size": BATCH, "max_wait": "0s", "learning_rate": 3e-4}
    records = loop.send(loop.serving.records(BATCH), [*([0, 1] * BATCH)[: BATCH - 1], last_reward])
    liked = records[1::2][:flipped]
    with loop.trainer(**train):
        loop.settle()
        assert Log(loop.client).append([(POLICY, reward(made, 0)) for made in liked])[0].value == "accepted"
        loop.wait(lambda: loop.registry.release().latest == 2, "the second update")
        books = loop.settle()
    assert (books.counts["trained"], books.dropped, loop.report()["version"]) == (BATCH, {}, 2)

    scorer = start_scorer(folder, train=loop.config(**train).policies[POLICY].train)

    def logprobs(version):
        scorer.load(read_weights(loop.store, loop.registry.manifest(version)))
        with torch.no_grad():
            return torch.stack([scorer.score([Answer(made)]).logprobs.sum() for made in liked])

    before, after_up, after_down = map(logprobs, range(3))
    assert (after_down < before).all() and (before < after_up).all()


@pytest.mark.parametrize(("back_to", "expected"), [(0, -1), (1, -2)], ids=["rolled back", "kept"])
def test_a_changed_thumb_undoes_the_first_only_if_the_weights_still_hold_it(loop, back_to, expected):
    with loop.trainer(max_wait="0s", algorithm="reinforce"):
        liked = loop.train()[1]
        loop.train()
        loop.roll_back(back_to)
        loop.train()
        Log(loop.client).append([(POLICY, reward(liked, 0))])
        loop.wait(lambda: loop.registry.release().latest == 4, "the update")
    assert loop.report()["advantage_min"] == pytest.approx(expected)
