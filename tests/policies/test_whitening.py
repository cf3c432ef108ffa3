"""A new adapter's A, made to suit its layers' inputs."""

import numpy as np
import pytest
import torch

from liveloop_policies.whitening import whiten


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_it_is_what_an_exact_decomposition_gives():
    inputs = random(200, 4) * torch.tensor([40, 20, 10, 5]) @ random(4, 32) + random(200, 32)
    a = random(3, 32)
    rows = inputs.double().numpy()
    sizes = np.sqrt((rows[1:] ** 2).mean(0))
    scales = 1 / (sizes + sizes.mean() / 2)
    scales /= scales.mean()
    _, strengths, directions = np.linalg.svd(rows * scales, full_matrices=False)
    flattened = np.minimum(1, strengths[4] / strengths)
    expected = a.numpy() @ directions.T @ np.diag(flattened) @ directions * scales
    assert np.allclose(whiten(a, inputs), expected, atol=0.02)


def test_what_all_inputs_share_no_longer_swamps_what_tells_them_apart():
    inputs, a = 30 * random(1, 64) + random(300, 64), random(4, 64)

    def shared(a):
        outputs = inputs @ a.T
        return outputs.mean(0).norm() / outputs.std(0).norm()

    assert shared(a) > 10 and shared(whiten(a, inputs)) < 0.5


@pytest.mark.parametrize("inputs", [torch.zeros(40, 16), torch.ones(40, 16), random(1, 16), random(40, 2)])
def test_inputs_with_hardly_any_directions_leave_it_finite_and_alive(inputs):
    whitened = whiten(random(4, inputs.shape[1]), inputs)
    assert whitened.isfinite().all() and whitened.norm(dim=1).min() > 0.1


def test_a_few_distinct_tokens_still_reach_the_adapter():
    inputs, a = random(12, 256).repeat(30, 1), random(4, 256)
    assert (inputs @ whiten(a, inputs).T).norm() > (inputs @ a.T).norm() / 2
