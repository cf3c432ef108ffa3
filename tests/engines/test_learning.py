"""Full weights through the server, Redis and the trainer, in processes of their own."""

from itertools import count
from statistics import fmean

import pytest

from tests.engines.driving import settings_for
from tests.loop.users import visit, wait_until_settled
from tests.processes import Up
from tests.serving import ok

TRAIN = {"lora_rank": 0, "batch_size": 32, "learning_rate": 1e-3, "max_wait": "3s"}
ROUNDS = 16
CONTROLS = 3  # under shuffled rewards the weights wander, and one run may end anywhere


@pytest.mark.long
@pytest.mark.timeout(600)
def test_full_weights_learn_but_not_from_shuffled_rewards(engine, model, tmp_path):
    seeds = count()

    def mean_rewards(**options):
        means = []
        for _ in range(ROUNDS):
            means.append(fmean(visit(up, TRAIN["batch_size"], next(seeds), max_tokens=1, **options)[1]))
            wait_until_settled(up)
        return means

    with Up(tmp_path, model, **settings_for(engine, train=TRAIN)) as up:
        real = mean_rewards()
        parity = max(version["report"]["parity_error"] for version in up.versions()[1:])
        shuffled = []
        for _ in range(CONTROLS):
            ok(up.act("rollback", to=0))
            shuffled += mean_rewards(shuffle=True)[-4:]
    first, last, control = real[0], fmean(real[-4:]), fmean(shuffled)
    print(
        f"\n{engine}: first {first:.2f}, last {last:.2f}, shuffled {control:.2f}, parity_error {parity:.2g}"
    )
    assert first < 0.6 < 0.8 < last
    assert control < last - 0.15
    assert 0 < parity < 1e-4
