"""Three ranks, among which rows do not divide evenly; half precision; and two GPUs."""

import pytest
import torch

from liveloop_policies.families import make_scorer
from liveloop_trainer.learner.update import Learner
from tests.distributed.comparing import assert_alike, uneven_samples
from tests.distributed.rig import start_job
from tests.trainer.test_learner import step

NEEDS_TWO_CARDS = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
]


@pytest.mark.parametrize(
    ("ranks", "device", "dtype"),
    [
        pytest.param(3, "cpu", "float32", marks=pytest.mark.long),
        pytest.param(2, "cpu", "bfloat16", marks=pytest.mark.long),
        pytest.param(2, "cuda", "float32", marks=NEEDS_TWO_CARDS),
        pytest.param(2, "cuda", "bfloat16", marks=NEEDS_TWO_CARDS),
    ],
)
def test_they_give_the_update_of_one_process(folder, tmp_path, ranks, device, dtype):
    policy = {"kind": "language", "model": str(folder), "device": device, "dtype": dtype}
    train = {
        "batch_size": 16,
        "learning_rate": 1e-4,
        "micro_batch_tokens": 64,
        "gradient_checkpointing": True,
    }
    policies = {f"rank{rank}": policy | {"train": train | {"lora_rank": rank}} for rank in (0, 2)}
    samples = uneven_samples(folder, device=device, dtype=dtype, cache_tokens=4096)
    with start_job(policies, tmp_path, ranks) as job:
        for name, config in job.config.policies.items():
            learner, twin = job.learner(name), Learner(make_scorer(config), config.train)
            norms = [step(each, samples).report["grad_norms"] for each in (learner, twin)]
            assert {each.device.type for each in learner.scorer.parameters().values()} == {device}
            assert norms[0] == pytest.approx(norms[1], rel=1e-3 if dtype == "float32" else 0.05)
            if dtype == "float32":
                assert_alike(learner, twin, job.store, f"{ranks} ranks, {name}")
