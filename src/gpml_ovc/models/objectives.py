"""What fitting maximises, and how it scores rows."""

import math
from dataclasses import replace

import torch
from gpytorch import Module
from torch import Tensor

from ..ovc import algebra, sites
from ..ovc.linalg import add_diagonal, cholesky, whiten
from ..ovc.observer import Observer
from ..ovc.prior import Prior
from ..ovc.process import Process
from ..ovc.rows import Rows
from ..ovc.summary import Basis
from .state import State

FITTING_JITTER = 1e-8
"""More than a posterior gets: a line search needs an objective that is smooth to many digits."""


def log_evidence(prior: Prior, rows: Rows) -> Tensor:
    """log N(y | μ, K + Σ), the exact GP's marginal likelihood."""
    (stage,) = Process(prior, ()).condition(rows).chain
    return _log_normal(stage.whitened.square().sum(), 2 * stage.lower.diagonal().log().sum(), rows)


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
    # Woodbury's identity, with G Gᵀ = I + C̃
    G = cholesky(add_diagonal(C, 1.0))
    squares = squares - whiten(c, G).square().sum()
    return _log_normal(squares, log_determinant + 2 * G.diagonal().log().sum(), rows)


def variational_bound(
    prior: Prior, observer: Observer, inducing_points: Tensor | None, rows: Rows
) -> tuple[Tensor, Rows]:
    """The ELBO under any likelihood with q at its optimum, and the rows with the sites found."""
    if inducing_points is None:
        belief = sites.Belief.of_prediction(Process(prior, ()).at_rows(rows), FITTING_JITTER)
    else:
        basis = Basis.at(prior, inducing_points, FITTING_JITTER)
        belief = sites.Belief.of_prior(basis.locate(rows.x))
    search = sites.Search(replace(observer, method="natural"), belief, rows)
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


def _log_normal(squares: Tensor, log_determinant: Tensor, rows: Rows) -> Tensor:
    return -0.5 * (squares + log_determinant + len(rows) * math.log(2 * math.pi))
