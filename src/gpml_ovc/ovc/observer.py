"""What any one-dimensional GPyTorch likelihood says about f, by quadrature and autograd."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from gpytorch.likelihoods import BernoulliLikelihood, LaplaceLikelihood, Likelihood
from torch import Tensor, distributions

from .arrays import ArrayLike, as_column, reject
from .rows import Rows

METHODS = ("natural", "laplace")
NUM_NODES = 32


@cache
def hermite(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Float64 nodes and weights for expectations under N(0, 1)."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    with torch.inference_mode(False):
        return torch.tensor(nodes, device=device), torch.tensor(
            weights / weights.sum(), device=device
        )


def spread_nodes(mean: Tensor, variance: Tensor, count: int = NUM_NODES) -> tuple[Tensor, Tensor]:
    """Values of f along a new first dimension, and weights shaped to multiply them."""
    nodes, weights = (
        t.view(-1, *[1] * max(mean.dim(), variance.dim())) for t in hermite(count, mean.device)
    )
    return torch.addcmul(mean, variance.sqrt(), nodes), weights


@dataclass(frozen=True)
class Observer:
    """A likelihood, applied to (f - offset) / scale.

    A row's *labels* are its target followed by the likelihood's `row_arguments`.

    Attributes:
        method: "natural" sites maximise the ELBO; "laplace" sites expand about the mode.
    """

    likelihood: Likelihood
    method: str = "natural"
    offset: Tensor | float = 0.0
    scale: Tensor | float = 1.0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(
                f"Expected site_method to be one of {METHODS}, but got {self.method!r}."
            )
        if self.method == "laplace" and type(self.likelihood) is LaplaceLikelihood:
            raise ValueError(
                "Expected site_method='natural' with a LaplaceLikelihood, whose log density has no "
                "curvature at its mode, but got 'laplace'."
            )

    @property
    def arguments(self) -> Mapping[str, float | None]:
        return getattr(self.likelihood, "row_arguments", {})

    @property
    def is_probit(self) -> bool:
        return type(self.likelihood).forward is BernoulliLikelihood.forward

    def given(self, f: Tensor, arguments: Tensor) -> distributions.Distribution:
        """p((y - offset) / scale | f), with a row argument in each column of `arguments`."""
        keywords = dict(zip(self.arguments, arguments.unbind(-1), strict=True))
        return self.likelihood.forward(self._standard(f), **keywords)

    def _standard(self, values: Tensor) -> Tensor:
        return (values - self.offset) / self.scale if isinstance(self.scale, Tensor) else values

    def log_prob(self, f: Tensor, labels: Tensor) -> Tensor:
        y = labels[..., 0]
        if self.is_probit:  # GPyTorch's goes through probabilities, which saturate beyond |f| = 8
            return torch.special.log_ndtr((2 * y - 1) * f)
        value = self.given(f, labels[..., 1:]).log_prob(self._standard(y))
        return value - self.scale.log() if isinstance(self.scale, Tensor) else value

    def expected_log_prob(self, mean: Tensor, variance: Tensor, labels: Tensor) -> Tensor:
        """E[log p(y | f)] for f ~ N(mean, variance)."""
        if type(self.likelihood) is LaplaceLikelihood:  # quadrature would miss the kink
            # E|y - f| = s √(2/π) exp(-t²) + e erf(t), for e = y - mean and t = e / (s √2)
            error, spread = labels[..., 0] - mean, (2 * variance).sqrt()
            t, width = error / spread, self.likelihood.noise.sqrt() * self.scale
            distance = spread * torch.exp(-t.square()) / math.sqrt(math.pi) + error * t.erf()
            return -distance / width - (2 * width).log()
        f, weights = spread_nodes(mean, variance, 2 if self.method == "laplace" else NUM_NODES)
        return (weights * self.log_prob(f, labels)).sum(0)

    def require_known(self, given: Mapping[str, ArrayLike]) -> None:
        if unknown := sorted(set(given) - set(self.arguments)):
            raise TypeError(
                f"Expected only the per-row keywords {list(self.arguments)} of "
                f"{type(self.likelihood).__name__}, but got {unknown}."
            )

    def label(self, rows: Rows, name: str, given: Mapping[str, ArrayLike]) -> Rows:
        """The rows with checked labels, and no sites yet. Missing targets stay NaN."""
        self.require_known(given)
        columns, missing = [rows.y], rows.y.isnan()
        for key, default in self.arguments.items():
            if given.get(key, default) is None:
                raise ValueError(f"Expected {key}= for each row, as the likelihood has no default.")
            column = as_column(given.get(key, default), key, rows.x, broadcast=True)
            column = column.expand(torch.broadcast_shapes(column.shape, missing.shape))
            reject(~(column.isfinite() | missing), key, "finite", column, "Correct that row.")
            columns.append(column.masked_fill(missing, 1.0))
        labels = torch.stack(torch.broadcast_tensors(*columns), dim=-1)
        if not labels.numel():
            return replace(rows, labels=labels)
        with torch.no_grad():
            f = torch.zeros_like(labels[..., 0]) + self.offset
            y, support = labels[..., 0], self.given(f, labels[..., 1:]).support
            assert support is not None
            valid = support.check(self._standard(y)) & ~missing
            if valid.any():
                known = labels.where(valid.unsqueeze(-1), labels[valid][0])
                valid = valid & self.log_prob(f, known).isfinite()
        if not (valid | missing).all():
            expected = f"possible under {type(self.likelihood).__name__} ({_describe(support)})"
            values = labels if self.arguments else y
            reject(~(valid | missing), name, expected, values, "Correct it, or use NaN to skip it.")
        return replace(rows, labels=labels)

    def expectation(self, mean: Tensor, variance: Tensor, arguments: Tensor) -> Tensor:
        """E[y] for f ~ N(mean, variance): a probability, a rate or a value."""
        if self.is_probit:
            return torch.special.ndtr(mean * (1 + variance).rsqrt())
        f, weights = spread_nodes(mean, variance)
        return self.offset + self.scale * (weights * self.given(f, arguments).mean).sum(0)

    def location_scale(self, like: Tensor, arguments: Tensor) -> Tensor | None:
        """The width of the noise if y is f plus Student-t or Laplace noise, else None."""
        f = like.new_full(arguments.shape[:-1], 0.5) * self.scale + self.offset
        given = self.given(f, arguments)
        if not isinstance(given, distributions.StudentT | distributions.Laplace):
            return None
        return given.scale * self.scale if torch.allclose(given.loc, self._standard(f)) else None

    def fantasy_noise(self, mean: Tensor, variance: Tensor, arguments: Tensor) -> Tensor:
        """The noise of the Gaussian site for a future row: 1 / E[Fisher information]."""
        f, weights = spread_nodes(mean, variance, 12)
        if self.is_probit:
            # φ(f)² / (Φ(f) Φ(-f))
            log_odds = torch.special.log_ndtr(f) + torch.special.log_ndtr(-f)
            information = torch.exp(-f.square() - log_odds) / (2 * math.pi)
        else:
            step = 1e-4 * self.scale
            information = (
                _information(self.given(torch.stack([f - step, f + step]), arguments))
                / (2 * step) ** 2
            )
        average = (weights * information).sum(0).clamp_max(1e100)
        return average.clamp_min(1e-12 / self.scale**2).reciprocal()


def two_point(draws: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Turn standard normal draws, along the first dimension, into those of a standardised label.

    A label has two outcomes, and a normal's tails would credit it with surprises that it cannot
    bring. The highest draws become ones, in the share p = P(y = 1); the boundary is soft, so that
    the result is smooth in p.
    """
    count, odds = len(draws), mean * (1 + variance).rsqrt()
    chance = torch.special.ndtr(odds)
    ranks = draws.detach().argsort(0).argsort(0) + 0.5
    labels = torch.sigmoid(4 * (ranks - count * (1 - chance)))
    spread = (chance * torch.special.ndtr(-odds)).clamp_min(0.1 / count).sqrt()
    return (labels - labels.mean(0)) / spread


def _information(pair: distributions.Distribution) -> Tensor:
    """The squared Fisher distance between two close distributions stacked in dimension 0."""

    def change(parameter: Tensor) -> Tensor:
        return (parameter[1] - parameter[0]).square()

    if isinstance(pair, distributions.StudentT):
        shift, stretch = change(pair.loc) / pair.scale.mean(0).square(), change(pair.scale.log())
        return ((pair.df[0] + 1) * shift + 2 * pair.df[0] * stretch) / (pair.df[0] + 3)
    if isinstance(pair, distributions.Laplace | distributions.Normal):
        factor = 2 if isinstance(pair, distributions.Normal) else 1
        return change(pair.loc) / pair.scale.mean(0).square() + factor * change(pair.scale.log())
    # Exact for exponential families in y, such as Poisson and binomial; else a lower bound
    return change(pair.mean) / pair.variance.mean(0).clamp_min(1e-100)


def _describe(support: distributions.constraints.Constraint) -> str:
    return {
        "_Boolean": "0 or 1",
        "_IntegerGreaterThan": "a whole number from 0",
        "_IntegerInterval": "a whole number from 0 to the number of trials",
        "_Interval": "strictly inside its range",
    }.get(type(support).__name__, repr(support))
