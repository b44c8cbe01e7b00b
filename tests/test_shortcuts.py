"""The faster routes give what the plain ones do: merged stages, and modules made on demand."""

import copy
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import pytest
import torch
from torch.testing import assert_close

from gpml_ovc import OnlineVariationalGP
from gpml_ovc.models.optimiser import Coordinate, minimise

from . import reference
from .cases import NOISE, UserGP, assert_moments, data, moments, online_gp, rand, signal


@pytest.mark.parametrize("rows", [3, 300])  # fewer than the points leave C singular
@pytest.mark.parametrize("conditionings", [0, 2])
@pytest.mark.parametrize(("count", "gradient"), [(40, False), (5, True)])
def test_merged_stages_equal_the_dense_formulas(rows, conditionings, count, gradient):
    z, (x, y), (new_x, new_y) = rand(12, 2), data(rows), data(3 * conditionings)
    gp = online_gp(x[:0], y[:0], inducing_points=z, move_inducing_points=False).update(x, y)
    test = rand(count, 2).requires_grad_(gradient)
    parts = gp.covar_module, gp.mean_module, z, x, y, NOISE
    expected = reference.condition(*reference.sgpr(*parts, torch.cat([new_x, test])), new_y, NOISE)
    for i in range(0, len(new_x), 3):
        gp = gp.condition_on_observations(new_x[i : i + 3], new_y[i : i + 3])
    assert gp._state.process.suited_to(test) is not gp._state.process
    actual = moments(gp.posterior(test))
    assert_moments(actual, expected)
    if gradient:
        assert_close(*(torch.autograd.grad(m.sum() + c.sum(), test) for m, c in (actual, expected)))


@pytest.mark.parametrize("noise", [0.0, 1e-8, 1e-4])
@pytest.mark.parametrize("lengthscale", [0.1, 1.0, 10.0])
def test_tiny_variances_do_not_depend_on_the_size_of_the_query(noise, lengthscale):
    x, test, kernel = rand(2000, 1), rand(200, 1), gpytorch.kernels.RBFKernel()
    kernel.lengthscale = lengthscale
    gp = OnlineVariationalGP(x, signal(x), noise + 0 * x, covar_module=kernel, inducing_points=64)
    many, few = gp.posterior(test), gp.posterior(test[:20])
    assert_close(many.variance[:20], few.variance, rtol=1e-2, atol=0)


@torch.no_grad()
def test_a_q_wider_than_the_prior_and_edited_in_place_predicts_many_points():
    kinds = gpytorch.variational
    stock = UserGP(rand(8, 2), kinds.CholeskyVariationalDistribution, kinds.VariationalStrategy)
    ours, test = UserGP(rand(8, 2), kinds.CholeskyVariationalDistribution).eval(), rand(40, 2)
    stock(test)
    ours.load_state_dict(stock.state_dict())
    for width in (0.5, 3.0):
        for model in (ours, stock):
            q = model.variational_strategy._variational_distribution
            q.chol_variational_covar.data[-1, -1] = width
        assert_moments(ours(test), stock.train().eval()(test))


def test_default_modules_are_each_models_own():
    (x, y), test = data(20), rand(5, 2)
    first, second = OnlineVariationalGP(x, y), OnlineVariationalGP(x, y)
    mixed = OnlineVariationalGP(x, y, mean_module=gpytorch.means.ZeroMean())
    before = moments(first.posterior(test))
    for gp in (first, mixed):
        gp.covar_module.base_kernel.lengthscale = 5.0
        gp.likelihood.noise = 1.0
    assert (first.posterior(test).mean[:, 0] - before[0]).abs().max() > 0.1
    for gp in (second, OnlineVariationalGP(x, y)):
        assert_moments(gp.posterior(test), before, 0)
        assert all(parameter.requires_grad for parameter in gp.parameters())


def test_a_failed_first_load_leaves_a_model_that_still_notices_edits():
    (x, y), test = data(20), rand(5, 2)
    gp, twin = OnlineVariationalGP(x, y), OnlineVariationalGP(x, y)
    saved = OnlineVariationalGP(x, -y, 0.1 + 0 * y).state_dict()
    with pytest.raises(RuntimeError, match="surplus"):
        gp.load_state_dict({**saved, "surplus": x})
    for model in (gp, twin):
        model.likelihood.noise = 0.5
    assert_moments(copy.deepcopy(gp).posterior(test), twin.posterior(test))


def test_threads_that_ask_for_a_module_at_once_get_the_same_one():
    for _ in range(10):
        gp = OnlineVariationalGP(*data(5))
        with ThreadPoolExecutor(4) as pool:
            kernels = list(pool.map(getattr, [gp] * 4, ["covar_module"] * 4))
        assert all(kernel is gp.covar_module for kernel in kernels)


def test_a_short_reach_spares_wild_trials_and_finds_the_same_optimum():
    def trials(reach):
        raw, positive, seen = rand(1).requires_grad_(), gpytorch.constraints.Positive(), []

        def loss():  # so flat that L-BFGS overshoots
            seen.append(positive.transform(raw).log())
            return (seen[-1] - 8).cosh().log().sum()

        minimise(loss, [Coordinate.constrained(raw, positive.to(raw))], 50, 1e-8, id, reach)
        assert positive.transform(raw).log().item() == pytest.approx(8, abs=1e-4)
        return max(seen).item()

    assert trials(5.0) < 14 < trials(float("inf"))
