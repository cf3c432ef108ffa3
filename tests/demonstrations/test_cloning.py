"""What a policy does once it has been shown demonstrations."""

import numpy as np
import pytest
import torch

from liveloop_core.privacy.subjects import USER, Subject
from liveloop_policies.control.demonstrations.lots import Lot
from liveloop_policies.control.demonstrations.runs import runs_of, split
from liveloop_policies.control.pace import Pace
from liveloop_policies.families import make_scorer
from liveloop_policies.imitation import Demonstrated, make_imitator
from liveloop_policies.interfaces import Answer
from liveloop_trainer.catching_up.imitating import learn_demonstrations
from liveloop_trainer.learner.update import Learner
from tests.control import users_networks
from tests.control.arena import BOX, control_config
from tests.demonstrations.teachers import samples_of, signs

SPACES = {"observation_space": BOX, "action_space": {"type": "discrete", "n": 2}, "hidden_size": 16}
TORQUE = {"type": "box", "shape": [1], "low": -2, "high": 2}


class Pupil:
    def __init__(self, **settings):
        self.config = control_config(**SPACES | settings)
        self.scorer = make_scorer(self.config)
        self.learner = Learner(self.scorer, self.config.train)

    def samples(self, episodes, user=""):
        return samples_of(self.scorer, episodes, user)

    def learn(self, samples, earlier=()):
        return learn_demonstrations(self.learner, make_imitator(self.config), samples, earlier)

    @torch.no_grad()
    def scores(self, episodes):
        return self.scorer.score([own.answer for own in self.samples(episodes)])

    def chance(self, episodes):
        """Of the demonstrated actions."""
        return self.scores(episodes).logprobs.exp().mean().item()


def test_it_takes_the_demonstrators_choices_and_a_few_others():
    pupil = Pupil()
    pupil.scorer.recipe.restore(Pace(pupil.config.train.discount).state())
    result = pupil.learn(pupil.samples(signs(10)))
    assert not pupil.scorer.recipe.state()  # so a warm-up follows
    assert 0.9 < pupil.chance(signs(seed=1)) < 0.995
    assert result.report["demonstrations"]["held_out_episodes"] == 2
    assert not pupil.learner.weights.components["critic"].tensors["output.weight"].any()


def test_shuffled_actions_leave_the_policy_as_it_was():
    pupil = Pupil()
    before = pupil.scorer.weights()["actor"].tensors
    noise = np.random.default_rng(0)
    result = pupil.learn(pupil.samples((seen, noise.permutation(done)) for seen, done in signs(20, 50)))
    assert "is not applied" in result.report["note"]
    after = pupil.learner.weights.components["actor"].tensors
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items())


def test_an_exact_demonstrator_leaves_a_deviation_and_a_bound_is_reached(monkeypatch):
    monkeypatch.setattr("liveloop_policies.control.demonstrations.cloning._MOST_ROUNDS", 8)
    pupil = Pupil(action_space=TORQUE)
    pupil.learn(pupil.samples((seen, 3.0 * done - 1) for seen, done in signs(10)))
    ((seen, done),) = signs(1, 50, seed=1)
    means, log_spreads = pupil.scores([(seen, done)]).outline.T
    assert means[done == 0].median().item() == pytest.approx(-1, abs=0.1)
    assert means[done == 1].median() > 2.2  # so that most samples are clipped to the demonstrator's 2
    assert log_spreads.exp().mean().item() == pytest.approx(0.2 * 2, rel=0.25)


def cued(episodes, seed=0):
    """Only the first observation tells which action to take throughout."""
    for cue in np.random.default_rng(seed).integers(2, size=episodes):
        observations = np.zeros((7, 3), np.float32)
        observations[0, 0] = 2 * cue - 1
        yield observations, np.full(6, cue)


def test_a_memory_is_carried_from_window_to_window():
    recurrent, plain = Pupil(network="lstm", train={"segment_length": 3}), Pupil()
    for pupil in (recurrent, plain):
        pupil.learn(pupil.samples(cued(30)))
    assert recurrent.chance(cued(20, seed=1)) > 0.9 > 0.7 > plain.chance(cued(20, seed=1))


def test_a_network_of_ones_own_is_cloned_with_its_memory():
    pupil = Pupil(network=f"{users_networks.__file__}:Remembering")
    pupil.learn(pupil.samples(cued(20)))
    assert pupil.chance(cued(20, seed=1)) > 0.9


def test_windows_score_as_the_whole_episode_does_from_segments_in_any_order():
    pupil = Pupil(network="gru")
    (whole,) = pupil.samples(signs(1, 11))
    rows = pupil.scorer.rows_of(whole.answer)
    segments = [Answer(pupil.scorer.segment_record(rows[start : start + 5])) for start in (8, 0, 4)]
    (run,) = runs_of([Demonstrated(answer) for answer in segments], pupil.scorer)
    assert run.rows["target_return"].tolist() == list(range(11, -1, -1))
    lot = Lot([run], 100, 3, np.random.default_rng(0))
    lot.remember(pupil.scorer.actor)
    (windows,) = lot.tiles()
    parameters, _ = pupil.scorer.actor.replay(windows.columns, windows.lengths)
    torch.testing.assert_close(parameters, pupil.scorer.score([whole.answer]).outline)

    seen, unseen = split([run], np.random.default_rng(0))
    steps = [step for part in (*seen, *unseen) for step in part.rows["step"][:-1]]
    assert len(unseen) == 1 and sorted(steps) == list(range(11))


def test_a_picture_tells_the_action():
    def lit(episodes, seed):
        noise = np.random.default_rng(seed)
        for sides in noise.integers(2, size=(episodes, 5)):
            frames = noise.integers(50, size=(5, 2, 128), dtype=np.uint8)
            frames[range(5), sides] += 200
            yield frames.reshape(5, -1), sides[:-1]

    pupil = Pupil(observation_space={"type": "picture", "shape": [16, 16]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("liveloop_policies.control.demonstrations.cloning._RATE", 0.003)
        patch.setattr("liveloop_policies.control.demonstrations.cloning._MINIBATCH", 16)
        patch.setattr("liveloop_policies.control.demonstrations.cloning._MOST_ROUNDS", 2)
        pupil.learn(pupil.samples(lit(5, 0)))
    assert pupil.chance(lit(5, 1)) > 0.9


def test_one_users_many_episodes_do_not_outvote_the_others():
    pupil = Pupil()
    samples = pupil.samples(((seen, 1 - done) for seen, done in signs(20)), "eve")
    for seed, user in enumerate(("ann", "bob", "cy"), 1):
        samples += pupil.samples(signs(4, seed=seed), user)
    pupil.learn(samples)
    assert pupil.chance(signs(seed=9)) > 0.6  # unlimited, it would be 12 in 32


def test_a_transformer_keeps_the_episodes_until_their_user_is_deleted():
    pupil = Pupil(network="decision_transformer", layers=1, transformer={"context": 2})
    result = pupil.learn(pupil.samples(signs(4), "ann") + pupil.samples(signs(1, seed=1), "bob"))
    assert result.report["demonstrations"]["after"]["agreement"] == 1
    recipe = pupil.scorer.recipe
    assert [own.total for own in recipe.replay.episodes] == [12] * 5
    assert recipe.forget(lambda digests: {Subject(USER, "ann").digest: np.inf})
    assert len(recipe.replay.episodes) == 1


def test_a_fit_that_fails_leaves_the_learner_as_it_was(monkeypatch):
    monkeypatch.setattr("liveloop_policies.control.demonstrations.cloning._RATE", 1e38)
    pupil = Pupil(action_space=TORQUE)
    before = pupil.learner.weights
    result = pupil.learn(pupil.samples(signs()))
    assert (result.fates, result.report["reason"]) == (["rejected"] * 5, "it met non-finite numbers")
    assert pupil.learner.weights is before
