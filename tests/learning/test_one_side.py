"""A language model whose users send thumbs of one kind, through the real join."""

import pytest

from tests.learning.world import World, letter_of, topic_of
from tests.trainer.sites import Site, as_logged

WANTED = {10: 0, 11: 3}
THUMBS = {
    "up": lambda is_right, _: 1 if is_right else None,
    "down": lambda is_right, _: None if is_right else 0,
    "up at random": lambda _, chance: 1 if chance.random() < 0.4 else None,
}


@pytest.mark.parametrize(
    "kind", ["up", *(pytest.param(kind, marks=pytest.mark.long) for kind in ("down", "up at random"))]
)
def test_one_kind_of_thumb_teaches_unless_it_is_random(folder, redis, kind):
    site = Site(redis, train={"batch_size": 64})
    with World(folder, learning_rate=6e-3) as world:
        for _ in range(16):
            answers = world.ask([world.question(10 + at % 2) for at in range(32)])
            are_right = [letter_of(answer) == WANTED[topic_of(answer)] for answer in answers]
            site.wave(list(map(as_logged, answers)), [THUMBS[kind](own, world.chance) for own in are_right])
            batch = site.draw()
            if batch:
                site.commit(batch, world.learn(batch.samples).fates)
        learned = world.chance_of(WANTED)
    print(f"{learned:.2f}")
    assert learned < 0.5 if "random" in kind else learned > 0.6
