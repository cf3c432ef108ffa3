"""SAC in one process."""

from tests.control.arena import Arena


class SacArena(Arena):
    def __init__(self, make_env, seed=0, envs=1, **settings):
        train = {"algorithm": "sac"} | settings.get("train", {})
        super().__init__(make_env, seed, envs, **settings | {"train": train})

    def play(self):
        """The buffers know a segment by its id."""
        samples = super().play()
        for sample in samples:
            record = sample.answer.record
            record.id = f"{record.context.episode_id}/{record.context.step}/{0:016x}"
        return samples
