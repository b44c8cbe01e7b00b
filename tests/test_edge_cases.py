"""Corrections, odd units and odd rows, each against a model that never met them."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.models.transforms import Log
from gpytorch.likelihoods import (
    BernoulliLikelihood,
    BetaLikelihood,
    LaplaceLikelihood,
    MultitaskGaussianLikelihood,
)
from torch import nn
from torch.testing import assert_close

from gpml_ovc import GPML, BinomialLikelihood, LevelSetLookahead, LogPoissonLikelihood, Tasks
from gpml_ovc import OnlineVariationalGP as GP
from gpml_ovc.ovc.observer import Observer


@pytest.fixture
def data():
    torch.manual_seed(1)
    x = torch.rand(100, 1, dtype=torch.float64)
    return x, (6 * x[:, 0]).sin() + 0.05 * torch.randn(100, dtype=torch.float64)


def assert_same(a, b, x, tolerance=1e-5):
    ours, theirs = a.posterior(x), b.posterior(x)
    assert_close(ours.mean, theirs.mean, atol=tolerance, rtol=tolerance)
    assert_close(ours.variance, theirs.variance, atol=tolerance, rtol=tolerance)


def test_merging_into_an_empty_model_sets_its_scales(data):
    x, y = 1000 * data[0], 500 + 100 * data[1]
    assert_same(GP(x[:0], y[:0]).merge(GP(x, y)), GP(x[:0], y[:0]).update(x, y), x)


@pytest.mark.parametrize("count", [10, 31])
def test_removing_an_early_slip_restores_the_scales(data, count):
    x, y = data
    clean, slipped = (GP(x[:0], y[:0]).update(x[:count], y[:count]) for _ in range(2))
    slipped.update([0.5], 1e6).remove([0.5], 1e6)
    assert_same(slipped, clean, x)
    assert_same(*(gp.update(x[count:], y[count:]) for gp in (slipped, clean)), x)


def test_removing_a_first_row_rescales_unless_hyperparameters_were_set(data):
    x, y = data
    slips = y.index_fill(0, torch.tensor([0]), 1e6)
    assert_same(GP(x, slips).remove(x[0], 1e6), GP(x[1:], y[1:]), x, 1e-3)
    gp = GP(x, y)
    gp.likelihood.noise = 0.25
    assert gp.remove(x[0], y[0]).likelihood.noise.item() == pytest.approx(0.25)


def test_removed_rows_age_nothing(data):
    x, y = data
    clean, slipped = (GP(x[:40], y[:40], half_life=10) for _ in range(2))
    assert_same(slipped.update(x[40:], y[40:]).remove(x[40:], y[40:]), clean, x, 1e-3)


def test_remove_matches_per_row_keywords():
    gp = GP([[0.5], [0.5]], [2, 2], likelihood=BinomialLikelihood(), trials=[2, 100])
    assert gp.remove([[0.5]], [2], trials=2).predict([[0.5]]).item() < 0.1


def test_reset_keeps_the_known_noise(data):
    x, y = data
    gp = GP(x, y, torch.full_like(y, 0.01)).reset()
    added = gp.posterior(x, observation_noise=True).variance - gp.posterior(x).variance
    assert_close(added, torch.full_like(added, 0.01))


def test_several_outputs_in_small_units_have_no_variance_floor(data):
    x, y = data
    gp = GP(x, 1e-6 * torch.stack([y, -y], -1))
    expected = torch.cat([model.posterior(x).variance for model in gp.models], -1)
    assert_close(gp.posterior(x).variance, expected, atol=0, rtol=1e-6)


def test_outputs_keep_their_own_noise_and_warp(data):
    x, y = data
    likelihood = MultitaskGaussianLikelihood(2, has_global_noise=False).requires_grad_(False)
    likelihood.task_noises = torch.tensor([0.5, 0.9])
    gp = GP(x, torch.stack([y, y], -1), likelihood=likelihood, outcome_transform=None).fit()
    assert [m.likelihood.noise.item() for m in gp.models] == pytest.approx([0.5, 0.9], rel=1e-5)
    warped = GP(x, torch.stack([y, y.exp()], -1), outcome_transform=Log(outputs=[1])).fit()
    assert (warped.predict(x) - torch.stack([y, y.exp()], -1)).abs().mean() < 0.1


def test_exposure_in_any_unit_or_zero(data):
    x, y = data
    counts = torch.poisson(2 * y.exp())

    def best_gain(unit):
        gp = GP(x, counts, likelihood=LogPoissonLikelihood(), exposure=unit).fit()
        return LevelSetLookahead(gp, x, np.log(2 / unit)).evaluate_pool().max().item()

    assert best_gain(1e5) == pytest.approx(best_gain(1.0), rel=0.3)
    clean, gp = (GP(x, counts, likelihood=LogPoissonLikelihood()) for _ in range(2))
    assert_same(gp.update([0.5], 0, exposure=0.0), clean, x, 1e-3)
    with pytest.raises(TypeError, match="exposures"):
        gp.predict(x, exposures=100)


def test_laplace_noise(data):
    x, y = data
    observer = Observer(LaplaceLikelihood().double())
    f = torch.linspace(-10, 10, 200_001, dtype=torch.float64)
    mean, variance, labels = f.new_tensor([0.3]), f.new_tensor([0.5]), f.new_tensor([[0.1]])
    density = torch.distributions.Normal(mean, variance.sqrt()).log_prob(f).exp()
    expected = torch.trapezoid(density * observer.log_prob(f, labels), f)
    assert_close(observer.expected_log_prob(mean, variance, labels)[0], expected)
    gp = GP(x[:20], y[:20], likelihood=LaplaceLikelihood()).fit(max_steps=15)
    assert (gp.predict(x[:20])[:, 0] - y[:20]).abs().mean() < 0.1


def test_labels_under_inference_mode_and_an_empty_start(data):
    x, y = data
    gp = GP(x, y > 0, likelihood=BernoulliLikelihood())
    expected = gp.log_predictive(x, y > 0), gp.condition_on_observations(x[:2], y[:2] < 0)
    with torch.inference_mode():
        assert_close(gp.log_predictive(x, y > 0), expected[0])
        assert_same(gp.condition_on_observations(x[:2], y[:2] < 0), expected[1], x)
    shares = GP(x[:0], y[:0], likelihood=BetaLikelihood()).update(x, y.sigmoid())
    assert shares.summary()["rows_seen"] == 100


def test_frames_with_odd_types_and_a_failed_load(data):
    x, y = data
    frame = pd.DataFrame({"id": np.arange(100) // 10, "x": x[:, 0].tolist(), "y": y.tolist()})
    tasks = Tasks.from_frame(frame.astype({"x": object}), "id", "x", "y")
    assert tasks.num_inputs == 1
    learner = GPML().fit(tasks, shots=3, steps=2)
    with pytest.raises(TypeError, match="one type"):
        learner.predict_frame(frame[:3].assign(id="0"), frame[3:10])
    before = learner.predict(x[:3], y[:3], x).mean
    other = GPML(nn.Linear(1, 1)).fit(tasks, shots=3, steps=2)
    with pytest.raises(RuntimeError):
        learner.load_state_dict(other.state_dict())
    assert_close(learner.predict(x[:3], y[:3], x).mean, before)
