"""Where to observe next, to learn about f over a whole pool of sites."""

import math
from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions.errors import UnsupportedError
from botorch.models.model import Model
from botorch.utils.transforms import concatenate_pending_points, t_batch_mode_transform
from torch import Tensor

from ..models.state import State
from ..ovc.arrays import ArrayLike
from ..ovc.linalg import chunk_size, squared_norms, whiten
from ..ovc.process import Prediction
from ..ovc.rows import Rows
from ..ovc.snapshot import detached
from .tools import Mirror, as_inputs_of, as_pending, plain_states

_NODES, _WEIGHTS = (values.tolist() for values in np.polynomial.legendre.leggauss(5))


class PoolLookahead(AcquisitionFunction):
    """Values observations by how much of the variance they would explain at each site of a pool."""

    def __init__(self, model: Model, pool: ArrayLike, X_pending: Tensor | None) -> None:
        mirror = Mirror(model)
        super().__init__(mirror.current())
        self._mirror = mirror
        self._cache: tuple[State, Prediction, Tensor, Tensor] | None = None
        self._state()
        self.register_buffer("pool", as_inputs_of(self.model, pool).detach(), persistent=False)
        self.set_X_pending(as_pending(self.model, X_pending))

    @abstractmethod
    def value(self, mean: Tensor, variance: Tensor, explained: Tensor) -> Tensor:
        """From the sites' `n` means and variances, and the `b x n` variances explained."""

    def _state(self) -> State:
        self._mirror.refresh(self)
        states = plain_states(self.model)
        if states is None or len(states) > 1:
            raise UnsupportedError(
                "Expected an unbatched model of one output with no warping outcome transform, but "
                f"this {type(self.model).__name__} is not one. Model the warped targets directly."
            )
        return states[0]

    @detached
    def _at_pool(self, state: State) -> tuple[Prediction, Tensor, Tensor]:
        if self._cache is None or self._cache[0] is not state:
            sites = state.process.merged().at(state.prior.embed(self.pool.to(state.basis.inputs)))
            sites.factors()  # computed here, outside any graph
            self._cache = state, sites, sites.mean(), sites.variance()
        return self._cache[1:]

    @concatenate_pending_points
    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        """The values of `b x q x d` batches."""
        state, x = self._state(), as_inputs_of(self.model, X)
        sites, mean, variance = self._at_pool(state)
        state = replace(state, process=sites.process)  # their covariances need the same stages
        parts = x.flatten(0, -3).split(self._batches_at_once(x.shape[-2]))
        explained = (_explained(sites, *state.anticipate(part)) for part in parts)
        values = [self.value(mean, variance, part) for part in explained]
        return torch.cat(values).view(x.shape[:-2]).to(X.dtype)

    @torch.no_grad()
    def evaluate_pool(self, candidates: ArrayLike | None = None) -> Tensor:
        """The value of observing each of `n x d` candidates alone; by default, each pool site."""
        state = self._state()
        if candidates is not None or self.X_pending is not None or state.prior.is_pairwise:
            x = self.pool if candidates is None else as_inputs_of(self.model, candidates)
            return self(x.unsqueeze(-2))
        (sites, mean, variance), step, values = self._at_pool(state), self._batches_at_once(1), []
        for start in range(0, len(mean), step):
            part = sites.singly(slice(start, start + step))
            noise = state.future_noise(part)
            explained = _explained(sites, part, Rows(part.points.features, noise, noise))
            values.append(self.value(mean, variance, explained))
        return torch.cat(values).to(self.pool.dtype)

    def _batches_at_once(self, q: int) -> int:
        return max(chunk_size(self.pool) // (4 * len(self.pool) * q), 64)


def _explained(sites: Prediction, candidates: Prediction, rows: Rows) -> Tensor:
    """The `b x n` variances at the sites that the rows of each batch of candidates explain."""
    lower, _ = candidates.noisy_root(sites.process.prior.noise(rows))
    return squared_norms(whiten(sites.covariance_with(candidates), lower))


def expected_certainty_gain(distance: Tensor, explained: Tensor) -> Tensor:
    """The expected fall in p (1 - p), where p = Φ(distance) is the chance that f is above.

    If an observation will explain the share ρ of the variance of f, that fall is the variance of
    the new p, which is a bivariate normal probability (Chevalier et al., 2014). By Owen's T,

        Φ₂(a, a; ρ) - Φ(a)² = 1/π ∫_b¹ exp(-a² (1 + x²) / 2) / (1 + x²) dx,  b² = (1 - ρ) / (1 + ρ).
    """
    one, rate = explained.new_ones(()), distance.square() / (-2 * math.log(2))
    start = (2 / (1 + explained.clamp(0, 1 - 1e-12))).sub_(1).sqrt()
    total = torch.zeros_like(start)
    for node, weight in zip(_NODES, _WEIGHTS, strict=True):
        x = start.lerp(one, (1 + node) / 2)
        spread = torch.addcmul(one, x, x)
        total.addcdiv_((spread * rate).exp2_(), spread, value=weight / (2 * math.pi))
    return total * (1 - start)


class LevelSetLookahead(PoolLookahead):
    """The expected fall in the number of pool sites that might lie on either side of a threshold.

    That number is Σ p (1 - p) over the pool. It works under any likelihood, with `optimize_acqf` or
    `optimize_acqf_discrete`, and `evaluate_pool` scores a whole pool at once.

    Args:
        model: A single-output model: ours, or a stock one that `from_model` accepts.
        pool: The `n x d` sites to classify.
        threshold: On the scale of the latent f. For a prevalence of 0.1 under a
            `BinomialLikelihood`, that is logit(0.1).
        X_pending: Points that will be observed but have no result yet.
    """

    def __init__(
        self, model: Model, pool: ArrayLike, threshold: float, X_pending: Tensor | None = None
    ) -> None:
        super().__init__(model, pool, X_pending)
        self.threshold = float(threshold)

    def value(self, mean: Tensor, variance: Tensor, explained: Tensor) -> Tensor:
        distance = (mean - self.threshold) * variance.rsqrt()
        return expected_certainty_gain(distance, explained / variance).sum(-1)


class qOnlineIntegratedVariance(PoolLookahead):
    """A drop-in for `qNegIntegratedPosteriorVariance`: minus the mean variance left at `mc_points`.

    The work on those points is done once per state of the model.

    Args:
        model: A single-output model: ours, or a stock one that `from_model` accepts.
        mc_points: The `n x d` points over which the variance is averaged.
        X_pending: Points that will be observed but have no result yet.
    """

    def __init__(self, model: Model, mc_points: ArrayLike, X_pending: Tensor | None = None) -> None:
        super().__init__(model, mc_points, X_pending)

    def value(self, mean: Tensor, variance: Tensor, explained: Tensor) -> Tensor:
        return explained.mean(-1) - variance.mean()
