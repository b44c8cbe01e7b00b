"""The faster routes give what the plain ones do: merged stages, blocks, modules made on demand."""

import copy
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import pytest
import torch
from botorch.models.transforms import Standardize
from botorch.sampling import IIDNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from linear_operator.utils.errors import NotPSDError
from torch.testing import assert_close

from gpml_ovc import LevelSetLookahead, OnlineVariationalGP, qOnlineIntegratedVariance
from gpml_ovc.models.optimiser import Coordinate, minimise
from gpml_ovc.ovc import linalg
from gpml_ovc.ovc.process import Process
from gpml_ovc.ovc.rows import Rows
from gpml_ovc.ovc.stream import Policy, elect
from gpml_ovc.ovc.summary import Basis, Summary

from . import reference
from .cases import NOISE, UserGP, assert_moments, data, moments, online_gp, rand, randn, signal


@pytest.mark.parametrize("rows", [3, 300])  # fewer than the points leave C singular
@pytest.mark.parametrize("conditionings", [0, 2])
@pytest.mark.parametrize(("count", "gradient"), [(40, False), (5, True)])
def test_merged_stages_equal_the_dense_formulas(rows, conditionings, count, gradient):
    z, (x, y), (new_x, new_y) = rand(12, 2), data(rows), data(3 * conditionings)
    gp = online_gp(x[:0], y[:0], inducing_points=z, move_inducing_points=False).update(x, y)
    test = rand(count, 2).requires_grad_(gradient)
    query = test.expand(2, -1, -1) if gradient else test
    parts = gp.covar_module, gp.mean_module, z, x, y, NOISE
    expected = reference.condition(*reference.sgpr(*parts, torch.cat([new_x, test])), new_y, NOISE)
    for i in range(0, len(new_x), 3):
        gp = gp.condition_on_observations(new_x[i : i + 3], new_y[i : i + 3])
    assert gp._state.process.suited_to(query) is not gp._state.process
    actual = tuple(t[0] if gradient else t for t in moments(gp.posterior(query)))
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


@pytest.mark.parametrize("size", [192, 200, 301, 515, 1030])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_blocked_products_equal_the_plain_ones(size, batch):
    rows, weights, lower = randn(*batch, 500, size), rand(500, 1), randn(size, size).tril()
    assert_close(linalg.gram(rows * weights, rows), (rows * weights).mT @ rows)
    assert_close(linalg.triangular_inner(rows, lower), rows @ lower.mT)
    assert_close(linalg.triangular_inner(rows, lower, transposed=True), rows @ lower)
    lower = linalg.add_diagonal(lower, float(size))
    assert_close(linalg.invert_lower(lower), torch.linalg.inv(lower))


def test_a_large_summary_gives_the_same_answers_once_it_is_well_used():
    z, (x, y), (new_x, new_y), test = rand(520, 4), data(900, 4), data(3, 4), rand(6, 4)
    gp = online_gp(x[:0], y[:0], inducing_points=z, move_inducing_points=False).update(x, y)
    parts = gp.covar_module, gp.mean_module, z, x, y, NOISE
    expected = reference.condition(*reference.sgpr(*parts, torch.cat([new_x, test])), new_y, NOISE)
    gradients, new_x = [], new_x.requires_grad_()
    for _ in range(20):
        actual = moments(gp.condition_on_observations(new_x, new_y).posterior(test))
        assert_moments(actual, expected)
        gradients += torch.autograd.grad(actual[0].sum() + actual[1].sum(), new_x)
    assert "maps" in vars(gp._state.process.stages[0])
    assert_close(gradients[-1], gradients[0])


@pytest.mark.parametrize("rows", [0, 10, 200])
@pytest.mark.parametrize("noise", [NOISE, 1e-9])  # the second is too certain to be merged
def test_a_pool_scores_its_own_sites_as_it_does_other_candidates(rows, noise):
    gp, pool = online_gp(*data(rows), noise, inducing_points=16), rand(700, 2)
    for function in (LevelSetLookahead(gp, pool, 0.5), qOnlineIntegratedVariance(gp, pool)):
        assert_close(function.evaluate_pool(), function(pool[:, None]))


@pytest.mark.parametrize("draws", [(7, 1, 1), (7, 2, 1), (7, 1, 3), (7, 2, 3), (2, 3), (1, 1)])
def test_samples_are_the_mean_plus_the_factor_times_the_draws(draws):
    x, y = data(20)
    fantasies = online_gp(x, y).condition_on_observations(rand(3, 2, 2), randn(2, 3, 2, 1))
    normal, z = fantasies.posterior(rand(3, 4, 2)).distribution, randn(*draws, 4)
    spread = torch.linalg.cholesky(normal.covariance_matrix) @ z.unsqueeze(-1)
    samples = normal.rsample(base_samples=z.expand(*draws[:-2], 2, 3, 4))
    assert_close(samples, normal.mean + spread.squeeze(-1))


@pytest.mark.parametrize(("noise", "is_unfamiliar"), [(1e-3, True), (100.0, False)])
def test_a_gap_that_the_noise_dwarfs_calls_for_no_election(noise, is_unfamiliar):
    gp, (x, y) = online_gp(*data(500), inducing_points=128), data(50)
    basis, rows = gp._state.basis, Rows(1.08 * x, y, noise + 0 * y)
    assert basis.is_unfamiliar(rows) == is_unfamiliar
    assert basis.is_unfamiliar(rows, basis.locate(rows.x)) == is_unfamiliar
    assert basis.is_unfamiliar(Rows(3 * x, y, noise + 0 * y))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_newest_rows_are_exact_after_updates_that_nobody_read_between(mode):
    gp, test = online_gp(*data(300), inducing_points=16), rand(5, 2).requires_grad_()
    for _ in range(3):
        x, y = data(100)
        gp.update(x, y)
    with mode():
        gp.posterior(rand(2, 2))
    summary = Process.of(gp._state.stream.summary).at(
        gp._state.prior.embed(torch.cat([x[-32:], test]))
    )
    expected = reference.condition(summary.mean(), summary.covariance(), y[-32:], NOISE)
    actual = moments(gp.posterior(test))
    assert_moments(actual, expected)
    assert_close(*(torch.autograd.grad(m.sum() + c.sum(), test) for m, c in (actual, expected)))


@pytest.mark.parametrize(
    ("kernel", "value"),
    [(gpytorch.kernels.RBFKernel, 1e10), (gpytorch.kernels.MaternKernel, 1e170)],
)
def test_an_input_that_overflows_the_kernel_fails_its_update_and_no_later_call(kernel, value):
    gp, test = OnlineVariationalGP(*data(300, 9), None, None, kernel(), None, 16), rand(5, 9)
    before, (x, y) = moments(gp.posterior(test)), data(100, 9)
    x[-2:, 0] = value
    with pytest.raises(NotPSDError, match="NaN or infinity"):
        gp.update(x, y)
    assert_moments(gp.posterior(test), before, 0)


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


def test_a_refused_trial_does_not_end_a_fit():
    x, test = rand(60, 1), rand(200, 1)
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
    likelihood = gpytorch.likelihoods.StudentTLikelihood()
    gp = OnlineVariationalGP(x, signal(x) + 0.01 * randn(60), None, likelihood, kernel).fit()
    # The true noise gives 3.19.
    assert gp.log_predictive(test, signal(test) + 0.01 * randn(200)).mean() > 2.8


def test_an_interrupted_stream_neither_blocks_readers_nor_takes_back_their_modules():
    gp, handed = OnlineVariationalGP(*data(20)), []

    def batches():
        yield data(5)
        handed.append(pool.submit(getattr, gp, "likelihood").result(timeout=30))
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        gp.update_from(batches())
    assert handed[0] is gp.likelihood
    assert gp.summary()["rows_seen"] == 20


def test_a_default_transform_can_be_removed_at_once():
    x, y = data(20)
    gp = OnlineVariationalGP(x, 50 + y)
    gp.outcome_transform = None
    assert gp.posterior(100 + x).mean.abs().max() < 1e-6


def test_a_model_built_in_inference_mode_can_be_fitted():
    (x, y), test = data(20), rand(5, 2)
    with torch.inference_mode():
        gp = OnlineVariationalGP(x.clone(), y.clone())
    assert_moments(gp.fit().posterior(test), OnlineVariationalGP(x, y).fit().posterior(test))


def test_paths_of_one_fantasy_at_many_points():
    gp, test = online_gp(*data(300), inducing_points=16), rand(5, 2)
    fantasy = gp.fantasize(rand(40, 2), IIDNormalSampler(torch.Size()))
    draws = draw_matheron_paths(fantasy, torch.Size([2000]))(test)
    assert_close(draws.mean(0), fantasy.posterior(test).mean[:, 0], atol=0.05, rtol=0)


def test_a_kernel_is_tried_unless_it_is_sure_to_work():
    (x, y), kernels = data(20), gpytorch.kernels
    with pytest.raises(RuntimeError, match="ard_num_dims"):
        OnlineVariationalGP(x[:0], y[:0], covar_module=kernels.RBFKernel(ard_num_dims=3))
    lazy = kernels.RFFKernel(8)
    gp = OnlineVariationalGP(x[:0], y[:0], covar_module=kernels.RBFKernel() + lazy)
    assert_close(gp.posterior(x).distribution.covariance_matrix, gp.covar_module(x).to_dense())


def test_the_defaults_start_at_the_modes_of_their_priors_beside_a_users_module():
    (x, y), mean = data(20), gpytorch.means.ConstantMean().requires_grad_(False)
    gp = OnlineVariationalGP(100 * x, 5 * y, mean_module=mean, outcome_transform=None)
    assert gp.mean_module is mean
    assert [name for name, p in gp.named_parameters() if not p.requires_grad] == [
        "mean_module.raw_constant"
    ]
    assert_close(gp.covar_module.outputscale, (5 * y).var())
    for _, module, prior, value, _ in gp.named_priors():
        assert_close(value(module), prior.loc.exp())


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("scale", [0, 1e-10, 1, 1e6])
def test_targets_are_standardised_as_botorch_would(rows, scale):
    x, y = rand(rows, 2), scale * (3 + randn(rows, 1))
    stock = Standardize(1)
    stock(y)
    ours = OnlineVariationalGP(x, y).outcome_transform.state_dict()
    assert_close(ours, stock.state_dict(), atol=0, rtol=1e-12, check_device=False)


def test_a_users_parameters_keep_their_flags_even_if_a_copy_would_not():
    class Rebuilt(gpytorch.means.LinearMean):
        def __deepcopy__(self, _):
            fresh = Rebuilt(2).to(self.weights)
            fresh.load_state_dict(self.state_dict())
            return fresh

    mean = Rebuilt(2).requires_grad_(False)
    gp = OnlineVariationalGP(*data(10), mean_module=mean)
    assert not any(parameter.requires_grad for parameter in mean.parameters())
    assert all(parameter.requires_grad for parameter in gp.covar_module.parameters())


@pytest.mark.parametrize("dropped", [slice(-3, None), slice(10, 13)])
def test_taking_back_recent_or_folded_rows_equals_the_dense_formulas(dropped):
    (x, y), test = data(100), rand(5, 2)
    gp, kept = online_gp(x, y, inducing_points=12), torch.ones_like(y, dtype=torch.bool)
    gp.remove(x[dropped], y[dropped])
    kept[dropped] = False
    x, y, old = x[kept], y[kept], 97 - gp.summary()["rows_exact"]
    parts = gp.covar_module, gp.mean_module, gp.inducing_points, x[:old], y[:old], NOISE
    before = reference.sgpr(*parts, torch.cat([x[old:], test]))
    assert_moments(gp.posterior(test), reference.condition(*before, y[old:], NOISE))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", ["mean", "variance"])
def test_predicting_before_each_update_changes_nothing(mode, read):
    (x, y), test = data(150), rand(5, 2).requires_grad_()
    silent, asked = (online_gp(x[:50], y[:50], inducing_points=12) for _ in range(2))
    for i in range(50, 150, 2):
        with mode():
            getattr(asked.posterior(x[i : i + 2] if i % 3 else x[:2]), read)
        silent.update(x[i : i + 2], y[i : i + 2]), asked.update(x[i : i + 2], y[i : i + 2])
    variances = [gp.posterior(test).variance.sum() for gp in (silent, asked)]
    assert_moments(asked.posterior(test), silent.posterior(test), 1e-13)
    assert_close(*(torch.autograd.grad(variance, test) for variance in variances))


def test_paths_at_many_points_equal_those_at_a_few():
    paths, x = (
        draw_matheron_paths(online_gp(*data(90), inducing_points=12), torch.Size([3])),
        rand(12_000, 2),
    )
    assert_close(paths(x)[:, -5:], paths(x[-5:]))
    assert_close(paths(x[:900].view(3, 300, 2))[1], paths(x[300:600])[1])


def test_points_that_stay_leave_room_for_all_the_newcomers_needed():
    (x, y), crowd = data(200), rand(60, 2) / 20
    prior = online_gp(x[:0], y[:0])._state.prior
    policy = Policy(300, move=False, by_usage=False, tolerance=0.01)
    newcomers, keep = elect(Summary.of_nothing(prior, crowd), Rows(x, y, NOISE + 0 * y), policy)
    assert keep[:60].tolist() == list(range(60))
    at = Basis.at(prior, torch.cat([crowd, newcomers])).locate(x)
    assert (at.unexplained / NOISE).log1p().sum() <= 0.01 * (at.variance / NOISE).log1p().sum()
