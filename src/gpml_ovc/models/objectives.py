"""What fitting maximises, and how it scores rows."""

import math
from dataclasses import replace
from typing import Any

import torch
from gpytorch import Module
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ovc import algebra, sites
from ..ovc.linalg import add_diagonal, cholesky, unwhiten_dual, whiten
from ..ovc.observer import Observer
from ..ovc.prior import Prior, floored
from ..ovc.process import Process
from ..ovc.rows import Rows
from ..ovc.search import Belief, Search
from ..ovc.summary import Basis
from .state import State

FITTING_JITTER = 1e-8
"""More than a posterior gets: a line search needs an objective that is smooth to many digits."""


def log_evidence(prior: Prior, rows: Rows) -> Tensor:
    """log N(y | μ, K + Σ), the exact GP's marginal likelihood."""
    points = prior.embed_data(rows.x)
    noise = floored(prior.noise(rows), prior.variance(points.features))
    covariance = add_diagonal(prior.covariance(points.features), noise)
    squares, log_determinant = _SquaresAndLogDeterminant.apply(covariance, rows.y - points.mean)
    return _log_normal(squares, log_determinant, rows)


def collapsed_bound(prior: Prior, inducing_points: Tensor, rows: Rows) -> Tensor:
    """A lower bound on `log_evidence`, with q(u) at its optimum:

        log N(y | μ, Φ Φᵀ + Σ) - ½ Σ_i log(1 + (k_ii - φ_iᵀ φ_i) / σ_i²).

    Titsias's (2009) bound has the ratio itself in place of the logarithm. This tighter one
    (Titsias, 2025; Bui et al., 2025) has the same optimal q(u) and inflates the noise less.
    """
    basis = Basis.at(prior, inducing_points, FITTING_JITTER)
    parts = []
    for features, residuals, noise, unexplained in basis.regression(rows):
        sums = algebra.data_sums(features, residuals, noise)
        parts.append((*sums, (residuals.square() / noise).sum(), (noise + unexplained).log().sum()))
    c, C, squares, log_determinant = (torch.stack(part).sum(0) for part in zip(*parts, strict=True))
    # Woodbury's identity
    explained, correction = _SquaresAndLogDeterminant.apply(add_diagonal(C, 1.0), c)
    return _log_normal(squares - explained, log_determinant + correction, rows)


def variational_bound(
    prior: Prior, observer: Observer, inducing_points: Tensor | None, rows: Rows
) -> tuple[Tensor, Rows]:
    """The ELBO under any likelihood with q at its optimum, and the rows with the sites found."""
    if inducing_points is None:
        belief = Belief.of_prediction(Process(prior, ()).at_rows(rows), FITTING_JITTER)
    else:
        basis = Basis.at(prior, inducing_points, FITTING_JITTER)
        belief = Belief.of_prior(basis.locate(rows.x))
    search = Search(replace(observer, method="natural"), belief, rows)
    found = search.run(tolerance=1e-5)
    return search.bound(found), search.as_rows(found.h, found.precision).detach()


def log_predictive(state: State, rows: Rows) -> Tensor:
    """The log density of each row on its own, in the units of the GP."""
    prior = state.prior
    if prior.observer is not None:
        return sites.log_predictive(prior.observer, state.process, rows)
    prediction = state.process.query(prior.embed(rows.x))
    deviation = (prediction.variance() + prior.noise(rows)).sqrt()
    return torch.distributions.Normal(prediction.mean(), deviation, validate_args=False).log_prob(
        rows.y
    )


def log_hyperprior(modules: Module) -> Tensor | float:
    """The log density of the hyperparameters under their registered priors."""
    return sum(
        prior.log_prob(get(module)).sum() for _, module, prior, get, _ in modules.named_priors()
    )


class _SquaresAndLogDeterminant(torch.autograd.Function):
    """rᵀ K⁻¹ r and log |K|. Their gradients take a third of the time of a Cholesky factor's."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        lower = cholesky(matrix)
        whitened = whiten(vector, lower)
        ctx.save_for_backward(lower, whitened)
        return whitened.square().sum(), 2 * lower.diagonal().log().sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (by_squares, by_determinant), (lower, whitened) = gradients, ctx.saved_tensors
        # With a = K⁻¹ r, the gradients in K are -a aᵀ and K⁻¹
        solved, inverse = unwhiten_dual(whitened, lower), torch.cholesky_inverse(lower.mT, True).mT
        by_matrix = inverse.mul_(by_determinant).addr_(solved, -by_squares * solved)
        return by_matrix, 2 * by_squares * solved


def _log_normal(squares: Tensor, log_determinant: Tensor, rows: Rows) -> Tensor:
    return -0.5 * (squares + log_determinant + len(rows) * math.log(2 * math.pi))
