"""The exact knowledge gradient over a finite set."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..models.state import State
from ..ovc.linalg import chunk_size
from ..ovc.snapshot import detached


def expected_rise(intercepts: Tensor, slopes: Tensor) -> Tensor:
    """E[max_j (a_j + b_j z)] - max_j a_j for standard normal z, for each row b of `slopes`.

    The maximum is piecewise linear, and each kink at z_k adds Δb_k E[(z - |z_k|)₊] (Frazier et al.,
    2009). We walk from kink to kink, outward from z = 0, until the normal density is negligible.
    """
    total = slopes.new_zeros(len(slopes))
    for sign in (1, -1):
        b, rows = slopes, torch.arange(len(slopes), device=slopes.device)
        line = intercepts.argmax().view(1, 1)  # the same for all rows, at first
        while len(rows):
            own = b.gather(1, line.expand(len(b), 1))
            # A line overtakes ours at |z| = gap / (its lead in slope); the first has the least.
            gap = (intercepts[line] - intercepts).clamp_min_(1e-150)
            inverse, line = (b - own if sign > 0 else own - b).div_(gap).max(dim=1, keepdim=True)
            z = inverse.squeeze(1).abs().reciprocal().clamp_max(40)
            tail = (-z.square() / 2).exp() / math.sqrt(2 * math.pi) - z * torch.special.ndtr(-z)
            total[rows] += (b.gather(1, line) - own).abs().squeeze(1) * tail.clamp_min(0)
            going = (z < 8).nonzero().squeeze(1)
            rows, b, line = rows[going], b[going], line[going]
    return total


def enumerated_rise(intercepts: Tensor, slopes: Tensor, odds: Tensor) -> Tensor:
    """The same for a label that is 1 with chance Φ(t), and moves the means by ±b φ(t) / Φ(±t)."""
    density = (-odds.square() / 2).exp().unsqueeze(-1) / math.sqrt(2 * math.pi)
    gaps, chance = intercepts - intercepts.max(), torch.special.ndtr(odds).unsqueeze(-1)
    return (chance * gaps + density * slopes).amax(-1) + (
        (1 - chance) * gaps - density * slopes
    ).amax(-1)


@detached
def expected_gains(state: State, pool: Tensor, others: Tensor, weight: float) -> Tensor:
    """The knowledge gradient of `weight * f` at each pool point. The choice includes `others`."""
    if pool.dim() != 2 or not len(pool):
        raise ValueError(f"Expected an n x d pool with n > 0, but got shape {tuple(pool.shape)}.")
    prior, size = state.prior, len(pool)
    prediction = state.process.query(prior.embed(torch.cat([pool, others.to(pool)])))
    features, intercepts = prediction.points.features, weight * prediction.mean()
    noise = prior.noise(state.anticipate(pool)[1])
    scale = weight * (prediction.variance()[:size] + noise).rsqrt()
    signs, factors = prediction.stacked_factors()
    gains, is_probit = [], prior.has_labels
    odds = prediction.mean()[:size] * (1 + prediction.variance()[:size]).rsqrt()
    if is_probit:
        scale = weight * (1 + prediction.variance()[:size]).rsqrt()
    for rows in torch.arange(size, device=pool.device).split(
        max(chunk_size(pool) // (4 * len(features)), 32)
    ):
        covariance = prior.kernel(features[rows], features)
        slopes = covariance.addmm_(signs * factors[rows], factors.mT).mul_(scale[rows, None])
        gains.append(
            enumerated_rise(intercepts, slopes, odds[rows])
            if is_probit
            else expected_rise(intercepts, slopes)
        )
    return torch.cat(gains)


@detached
def believe(state: State, x: Tensor) -> State:
    """The state after observing the predicted means at `x`: the same mean, and less variance."""
    if not len(x):
        return state
    prediction, rows = state.anticipate(x)
    return state.condition(replace(rows, y=prediction.mean()))


def select(
    state: State, pool: Tensor, others: Tensor, weight: float, q: int
) -> tuple[Tensor, Tensor]:
    """The indices and gains of q greedy picks."""
    if not 1 <= q <= len(pool):
        raise ValueError(f"Expected q between 1 and the pool's size, {len(pool)}, but got {q}.")
    indices, gains = pool.new_empty(0, dtype=torch.long), pool.new_empty(0)
    for _ in range(q):
        values = expected_gains(believe(state, pool[indices]), pool, others, weight)
        gain, index = values.index_fill(0, indices, -1.0).max(dim=0, keepdim=True)
        indices, gains = torch.cat([indices, index]), torch.cat([gains, gain])
    return indices, gains
