"""A language model whose thumbs are wired the wrong way round for a while, in separate processes."""

from itertools import count
from statistics import fmean

import pytest

from tests.loop.test_learning import TRAIN
from tests.loop.users import liking, visit, wait_until_settled
from tests.processes import Up
from tests.releases.bandit import decisions
from tests.tiny_models import build_tiny_model


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["reinforce", "auto"])
def test_the_model_from_before_inverted_thumbs_comes_back(tmp_path, algorithm):
    folder = build_tiny_model(tmp_path / "model", hidden_size=64)
    seeds = count()
    with Up(
        tmp_path, folder, train=TRAIN | {"max_wait": "3s", "algorithm": algorithm}, release={"keep": 2}
    ) as up:

        def share_liked(rounds, is_inverted):
            shares = []
            for _ in range(rounds):
                _, sent = visit(up, 32, next(seeds), lambda *answer: abs(is_inverted - liking(*answer)))
                shares.append(abs(is_inverted - fmean(sent)))
                wait_until_settled(up)
            print(" ".join(f"{share:.2f}" for share in shares))
            return shares

        before = share_liked(16, is_inverted=False)
        good = up.status()["released_version"]
        during = share_liked(24, is_inverted=True)
        after = share_liked(24, is_inverted=False)
        entries = decisions(up)
    print("\n".join(entry["text"] for entry in entries))
    restored = [entry["serving"] for entry in entries if entry["action"] == "rolled_back"]
    assert fmean(during[-4:]) < 0.3 < 0.7 < fmean(before[-4:])
    assert restored or algorithm == "auto"  # a fit may learn it again before the comparison ends
    assert not restored or 0 < restored[-1] <= good
    assert fmean(after[-4:]) > 0.85
