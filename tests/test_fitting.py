import copy
from dataclasses import replace

import gpytorch
import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.models import ModelListGP, SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood, SumMarginalLogLikelihood, VariationalELBO
from torch.testing import assert_close

from gpml_ovc import OnlineVariationalGP, progress
from gpml_ovc.models.objectives import collapsed_bound, log_evidence

from . import reference
from .cases import NOISE, assert_moments, data, moments, online_gp, rand, randn, signal


def error(gp, test, truth=signal):
    return (gp.posterior(test).mean[:, 0] - truth(test)).square().mean().sqrt().item()


def test_the_objectives_equal_their_dense_formulas():
    (x, y), z = data(50), rand(9, 2)
    gp = online_gp(x, y)
    prior, rows = gp._state.prior, gp._state.held_rows()
    K, cross = reference.gram(gp.covar_module, x), reference.gram(gp.covar_module, z, x)
    Q = cross.mT @ torch.linalg.solve(reference.gram(gp.covar_module, z), cross)

    def log_density(covariance):
        noisy = covariance + NOISE * torch.eye(50).to(x)
        return torch.distributions.MultivariateNormal(gp.mean_module(x), noisy).log_prob(y)

    bound = log_density(Q) - 0.5 * torch.log1p((K - Q).diagonal() / NOISE).sum()
    assert_close(log_evidence(prior, rows), log_density(K))
    assert_close(collapsed_bound(prior, z, rows), bound, atol=1e-3, rtol=0)
    assert bound < log_density(K)
    assert torch.autograd.gradcheck(lambda z: collapsed_bound(prior, z, rows), z.requires_grad_())
    few = rows[:6].map(torch.clone)
    assert torch.autograd.gradcheck(
        lambda x, y: log_evidence(prior, replace(few, x=x, y=y)),
        (few.x.requires_grad_(), few.y.requires_grad_()),
    )


def test_an_exact_fit_finds_botorchs_optimum():
    (x, y), test = data(40), rand(20, 2)
    stock = SingleTaskGP(x, y.unsqueeze(-1))
    gp = OnlineVariationalGP.from_model(stock).fit()
    fit_gpytorch_mll(ExactMarginalLogLikelihood(stock.likelihood, stock))
    assert_moments(gp.posterior(test), stock.posterior(test), 2e-3)


def test_a_sparse_fit_recovers_the_noise_and_the_function():
    x, y = data(1500)
    gp = OnlineVariationalGP(x, y, inducing_points=32).fit()
    noise = gp.likelihood.noise * gp.outcome_transform.stdvs**2
    assert_close(noise.item(), NOISE, atol=0, rtol=0.15)
    assert error(gp, rand(300, 2)) < 0.04


@pytest.mark.parametrize("n", [30, 400])
@pytest.mark.parametrize("options", [{}, {"outcome_transform": None}])
@pytest.mark.parametrize(("stretch", "scale"), [(1e-6, 1e9), (1e9, 1e-6)])
def test_a_change_of_units_does_not_change_the_predictions(n, options, stretch, scale):
    (x, y), test = data(n), rand(20, 2)
    units = x.new_tensor([stretch, 3.0])
    plain = OnlineVariationalGP(x, y, inducing_points=32, **options)
    scaled = OnlineVariationalGP((x + 5) * units, (y - 20) * scale, inducing_points=32, **options)
    for tolerance in (1e-5, 1e-2):  # before and after fitting
        a, b = plain.posterior(test), scaled.posterior((test + 5) * units)
        assert_close(b.mean / scale + 20, a.mean, atol=tolerance, rtol=0)
        assert_close(b.variance.sqrt() / scale, a.variance.sqrt(), atol=tolerance, rtol=0)
        plain.fit(), scaled.fit()


def test_a_users_kernel_is_fitted_in_raw_units_and_frozen_parameters_stay():
    x, y = data(200)
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=2))
    gp = OnlineVariationalGP(1e4 * x, y, covar_module=kernel, inducing_points=30)
    kernel.raw_outputscale.requires_grad_(False)
    outputscale = kernel.outputscale.item()
    assert error(gp.fit(), 1e4 * rand(100, 2), lambda x: signal(x / 1e4)) < 0.08
    assert gp.covar_module is kernel
    assert kernel.outputscale.item() == outputscale


def test_a_fast_signal_is_not_mistaken_for_noise():
    x = rand(600, 1)
    gp = OnlineVariationalGP(x, torch.sin(150 * x[:, 0]) + 0.1 * randn(600)).fit()
    assert error(gp, rand(100, 1), lambda x: torch.sin(150 * x[:, 0])) < 0.1


def test_categories_and_constant_columns():
    def truth(x):
        return torch.sin(6 * x[:, 0]) + 2 * (x[:, 1] == 1)

    x = torch.cat([rand(300, 1), (3 * rand(300, 1)).floor(), 7 + 0 * rand(300, 1)], dim=-1)
    gp = OnlineVariationalGP(x, truth(x) + 0.1 * randn(300), inducing_points=40, cat_dims=[-2])
    assert error(gp.fit(), x, truth) < 0.06
    assert set(gp.inducing_points[:, 1].tolist()) == {0, 1, 2}


@pytest.mark.parametrize("n", [0, 1, 2, 100])
def test_constant_targets_and_tiny_data_sets(n):
    x = rand(n, 2)
    posterior = (
        OnlineVariationalGP(x, 5 + 0 * x[:, 0], inducing_points=8).fit().posterior(rand(3, 2))
    )
    assert_close(posterior.mean, torch.full_like(posterior.mean, 5.0 * (n > 0)), atol=1e-3, rtol=0)
    assert (posterior.variance > 0).all()


@pytest.mark.parametrize("edited", [False, True])
def test_a_model_that_starts_empty_finds_the_scale_of_its_data(edited):
    x, y = data(60)
    gp = OnlineVariationalGP(x[:0], y[:0])
    if edited:
        gp.likelihood.noise = 0.02
        gp = gp.condition_on_observations(1e3 * x[:1], 1e5 + 50 * y[:1])
    for row, target in zip(1e3 * x, 1e5 + 50 * y, strict=True):
        gp.update(row, target)
    assert error(gp, 1e3 * rand(50, 2), lambda x: 1e5 + 50 * signal(x / 1e3)) < 50 * 0.3
    assert not edited or gp.likelihood.noise.item() == pytest.approx(0.02)


def test_a_refit_after_rows_have_left_the_memory_loses_none_of_them():
    (x, y), test = data(4000), rand(300, 2)
    gp = OnlineVariationalGP(x[:200], y[:200], inducing_points=40, memory_size=200).fit()
    small = error(gp, test)
    gp.update(x[200:], y[200:])
    before = error(gp, test)
    assert gp.summary()["rows_held"] < 300
    assert error(gp.fit(), test) < 1.15 * before < 0.6 * small


@pytest.mark.parametrize(
    "objective",
    [
        lambda gp: VariationalELBO(gp.likelihood, gp.model, num_data=100),
        lambda gp: VariationalELBO(gp.likelihood, gp, num_data=100),
        lambda gp: ExactMarginalLogLikelihood(gp.likelihood, gp),
        lambda gp: SumMarginalLogLikelihood(ModelListGP(gp).likelihood, ModelListGP(gp)),
    ],
)
def test_fit_gpytorch_mll_is_fit(objective):
    gp, test = OnlineVariationalGP(*data(100), inducing_points=12), rand(5, 2)
    expected = copy.deepcopy(gp).fit()
    assert not fit_gpytorch_mll(objective(gp)).training
    assert_moments(gp.posterior(test), expected.posterior(test))


def test_float32_and_pinned_points():
    (x, y), z = data(300), rand(20, 2).float()
    gp = OnlineVariationalGP(x.float(), y.float(), inducing_points=z, move_inducing_points=False)
    assert error(gp.fit(), rand(100, 2).float()) < 0.12
    assert_close(gp.inducing_points, z)


def test_an_interrupted_fit_changes_nothing(monkeypatch):
    gp, test = OnlineVariationalGP(*data(100), inducing_points=12), rand(5, 2)
    before, state = moments(gp.posterior(test)), copy.deepcopy(gp.state_dict())

    def interrupt(self, loss):
        raise KeyboardInterrupt

    monkeypatch.setattr(progress.Progress, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gp.fit()
    assert_close(gp.state_dict(), state, atol=0, rtol=0)
    assert_moments(gp.posterior(test), before, 0)


def test_only_long_fits_show_progress(monkeypatch, capsys):
    gp = OnlineVariationalGP(*data(20))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e6)
    copy.deepcopy(gp).fit()
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.0)
    copy.deepcopy(gp).fit(progress=False)
    assert not capsys.readouterr().err
    gp.fit()
    assert "Fitting: step 1" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_network_is_trained_as_a_plain_one_is():
    class Deep(gpytorch.kernels.RBFKernel):
        def forward(self, a, b, **options):
            return super().forward(self.network(a), self.network(b), **options)

    (x, y), network, kernels = data(30), torch.nn.Linear(2, 2), (Deep(), Deep())
    kernels[0].network, kernels[1].network = torch.jit.script(copy.deepcopy(network)), network
    before = network.weight.detach().clone()
    for kernel in kernels:
        OnlineVariationalGP(x, y, covar_module=kernel).fit(max_steps=3)
    assert not torch.allclose(network.weight, before.to(x))
    assert_close(kernels[0].network.weight, network.weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_kernel_whose_call_refuses_a_diagonal():
    (x, y), test = data(30), rand(300, 2)
    gp = online_gp(
        x, y, covar_module=gpytorch.kernels.ProductStructureKernel(gpytorch.kernels.RBFKernel(), 2)
    )
    plain = online_gp(x, y, covar_module=gpytorch.kernels.RBFKernel())
    assert_close(gp.posterior(test).variance, plain.posterior(test).variance)


def test_a_default_model_just_past_its_exact_size_is_fitted_as_the_exact_gp_is():
    (x, y), test = data(300), rand(50, 2)
    sparse, exact = (OnlineVariationalGP(x, y, inducing_points=size).fit() for size in (None, 300))
    assert_close(list(sparse.parameters()), list(exact.parameters()), atol=1e-6, rtol=0)
    assert len(sparse.inducing_points) < 100
    assert_moments(sparse.posterior(test), exact.posterior(test), 0.03)
