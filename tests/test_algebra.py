from functools import partial

import pytest
import torch
from botorch.models.kernels import CategoricalKernel
from gpytorch import kernels, settings
from linear_operator import pivoted_cholesky
from linear_operator.utils.errors import NotPSDError
from torch.testing import assert_close

from gpml_ovc.ovc import algebra, linalg
from gpml_ovc.ovc.kernels import as_function
from gpml_ovc.ovc.pivoting import Pivoting, even_sample

from . import reference
from .cases import modules, rand, randn


def dense(sums):
    covariance = torch.linalg.inv(linalg.add_diagonal(sums.C, 1.0))
    return covariance @ sums.c, covariance


def assert_describes(moments, sums, tolerance=1e-10):
    actual = moments.mean, moments.root @ moments.root.mT
    assert_close(actual, dense(sums), atol=tolerance, rtol=0)


@pytest.mark.parametrize("size", [1, 3, 40])
def test_absorbing_in_any_batches_equals_the_sums(size):
    features, y, noise = randn(40, 7), randn(40), rand(40) + 0.1
    moments = algebra.prior_moments(features.mT @ features)
    for part in zip(features.split(size), y.split(size), noise.split(size), strict=True):
        moments = algebra.absorb(moments, *part)
    sums = algebra.Sums(features.mT @ (y / noise), features.mT @ torch.diag(1 / noise) @ features)
    assert_describes(moments, sums)
    assert_close(algebra.implied_sums(moments), sums)
    assert_describes(algebra.absorb_sums(algebra.prior_moments(sums.C), sums), sums)
    assert_describes(algebra.implied_moments(sums), sums)


@pytest.mark.parametrize("size", [5, 130, 301])
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("noise", "tolerance"), [(0.1, 1e-10), (1e-8, 1e-5)])
def test_a_triangular_root_stays_triangular(size, rows, noise, tolerance):
    features, y = randn(3 * rows, size) / size**0.5, randn(3 * rows)
    ours = plain = algebra.prior_moments(features.mT @ features)
    for part in zip(features.split(rows), y.split(rows), (noise + 0 * y).split(rows), strict=True):
        ours, plain = algebra.absorb_lower(ours, *part), algebra.absorb(plain, *part)
    assert_close(ours.mean, plain.mean, atol=tolerance, rtol=0)
    assert_close(ours.root, linalg.lower_root(plain.root), atol=tolerance, rtol=0)
    more = algebra.absorb_sums(ours, algebra.data_sums(features, y, 1 + 0 * y))
    assert not ours.root.triu(1).any()
    assert not more.root.triu(1).any()


def test_discounting_along_the_principal_axes_scales_the_sums():
    sums = algebra.data_sums(randn(6, 9), randn(6), 1e-3 * rand(6))
    moments = algebra.principal(algebra.implied_moments(sums))
    for _ in range(30):
        moments = algebra.discount(moments, 0.8, is_principal=True)
    assert_describes(moments, algebra.Sums(*(0.8**30 * part for part in sums)))


def test_ten_thousand_rank_one_steps_do_not_drift():
    features, y, noise = randn(10_000, 8), randn(10_000), 1e-4 + 0 * rand(10_000)
    moments = algebra.prior_moments(features.mT @ features)
    for part in zip(features.split(1), y.split(1), noise.split(1), strict=True):
        moments = algebra.absorb(moments, *part)
    assert_describes(moments, algebra.data_sums(features, y, noise), 1e-12)


@pytest.mark.parametrize("indefinite", [False, True])
def test_projection_is_the_papers(indefinite):
    points, keep = rand(9, 2), torch.tensor([7, 0, 2, 8, 3])
    K = reference.gram(modules()["covar_module"], points).detach()
    lower = torch.linalg.cholesky(K)
    L = lower[:6, :6]
    sums = algebra.data_sums(randn(4, 6), randn(4), rand(4))
    sums = sums._replace(C=linalg.add_diagonal(sums.C, -0.7 * indefinite))
    new_lower, rotation = algebra.rotate_basis(lower, keep)
    assert_close(new_lower, torch.linalg.cholesky(K[keep][:, keep]))

    P = K[keep, :6] @ torch.linalg.inv(K[:6, :6])
    projected = algebra.project_sums(sums, rotation[:6])
    assert_close(new_lower @ projected.c, P @ L @ sums.c)
    assert_close(new_lower @ projected.C @ new_lower.mT, P @ L @ sums.C @ L.mT @ P.mT)
    moments = algebra.absorb_sums(algebra.prior_moments(L), sums)
    assert_describes(algebra.project(moments, rotation), projected)


@pytest.mark.parametrize("margin", [1.0, 3.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_pivots_are_the_greedy_ones(margin, weighted):
    scale = 1 + rand(30)
    K = reference.gram(modules()["covar_module"], rand(30, 2)).detach() * scale * scale[:, None]
    weights = rand(30) if weighted else None
    priority = torch.ones_like(scale) if weights is None else weights.clone()
    priority[:12] *= margin
    chosen = Pivoting(K, 12, margin, weights).order[:12].tolist()
    assert chosen == reference.greedy_pivots(K, 12, priority)
    if margin == 1 and not weighted:
        assert chosen == pivoted_cholesky(K, 12, return_pivots=True)[1][:12].tolist()


def test_pivots_fill_the_budget_even_with_duplicates():
    K = reference.gram(modules()["covar_module"], rand(3, 2).repeat(4, 1)).detach()
    chosen = Pivoting(K).order[:8]
    assert len(chosen.unique()) == 8
    assert sorted((chosen[:3] % 3).tolist()) == [0, 1, 2]


@pytest.mark.parametrize("incumbents", [0, 10])
@pytest.mark.parametrize("tolerance", [0.3, 0.01])
def test_the_pivots_needed_leave_a_small_share_of_the_gap(incumbents, tolerance):
    K = linalg.add_diagonal(reference.gram(modules()["covar_module"], rand(80, 2)).detach(), 1e-9)
    pivoting, noise = Pivoting(K, incumbents, weights=rand(80)), 0.1 * rand(80 - incumbents)

    def gap(count):
        chosen = pivoting.order[:count]
        residual = K - K[:, chosen] @ torch.linalg.solve(K[chosen][:, chosen], K[chosen])
        return torch.log1p(residual.diagonal()[incumbents:] / noise).sum()

    needed = pivoting.num_needed(80, noise, tolerance)
    assert gap(needed) <= tolerance * gap(0) < gap(needed - 1)


def test_an_even_sample_follows_no_period(device):
    chosen = even_sample(24_000, 1000, device)
    assert chosen.diff().max() < 3 * 24
    assert torch.bincount(chosen % 24).min() > 30


def test_cholesky_jitter_is_relative_and_only_where_needed():
    root = 1e-8 * randn(5, 2)
    good = linalg.add_diagonal(root @ root.mT, 1e-16)
    factor = linalg.cholesky(torch.stack([root @ root.mT, good]))
    assert_close(factor[0] @ factor[0].mT, root @ root.mT, atol=1e-28, rtol=0)
    assert_close(factor[1], torch.linalg.cholesky(good), atol=1e-22, rtol=0)
    with pytest.raises(NotPSDError, match="not positive definite"):
        linalg.cholesky(-good)


class Manhattan(kernels.MaternKernel):
    def covar_dist(self, x1, x2, diag=False, **_):
        return (x1 - x2 if diag else x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs().sum(-1)


class Doubled(kernels.RBFKernel):
    def __call__(self, *args, **kwargs):
        with settings.lazily_evaluate_kernels(False):
            return 2 * super().__call__(*args, **kwargs)


KERNELS = {
    "own distance": lambda: kernels.ScaleKernel(Manhattan(0.5)),
    "own call": lambda: Doubled(active_dims=[0, 2]),
    "rbf": lambda: kernels.RBFKernel(),
    "matern12": lambda: kernels.MaternKernel(0.5, ard_num_dims=3),
    "matern32": lambda: kernels.MaternKernel(1.5, ard_num_dims=3),
    "scaled columns": lambda: kernels.ScaleKernel(kernels.MaternKernel(active_dims=[2])),
    "linear": lambda: kernels.ScaleKernel(kernels.LinearKernel(ard_num_dims=2, active_dims=[0, 2])),
    "sum": lambda: kernels.RBFKernel(active_dims=[0, 1]) + kernels.LinearKernel(),
    "product": lambda: kernels.ScaleKernel(kernels.PeriodicKernel() * kernels.MaternKernel()),
    "categories": lambda: kernels.ScaleKernel(CategoricalKernel(ard_num_dims=3)),
    "categories, one scale": lambda: CategoricalKernel(active_dims=[0, 1]) * kernels.RBFKernel(),
    "other": lambda: kernels.RQKernel(ard_num_dims=3),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    "shapes", [((5,), (4,)), ((300,), (60,)), ((2, 3, 50), (3, 20)), ((3, 9), (4,)), ((4,), (3, 9))]
)
def test_kernel_functions_equal_the_modules(name, shapes, device):
    kernel = KERNELS[name]().to(device)
    for parameter in kernel.parameters():
        parameter.data += rand(parameter.numel()).view_as(parameter)
    a, b = (rand(*shape, 3).round(decimals=1 if "categ" in name else 9) for shape in shapes)
    a.requires_grad_(), b.requires_grad_()
    function = as_function(kernel, torch.float64, a.new_tensor(2.0))
    actual, expected = function(a, b), 2 * reference.gram(kernel, a, b)
    assert_close(actual, expected)
    assert_close(function.diagonal(a), 2 * kernel(a, diag=True))
    inputs, weights = [a, b, *kernel.parameters()], randn(*actual.shape)
    gradient = partial(torch.autograd.grad, allow_unused=True)
    assert_close(*(gradient(k, inputs, weights) for k in (actual, expected)))


@pytest.mark.parametrize("name", ["rbf", "matern32", "scaled columns"])
def test_kernel_functions_have_second_derivatives(name, device):
    function = as_function(KERNELS[name]().to(device), torch.float64, rand(1)[0])
    assert torch.autograd.gradgradcheck(function, [rand(n, 3).requires_grad_() for n in (3, 4)])
