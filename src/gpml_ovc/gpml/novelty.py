"""Allowing that a new task may be unlike any past one.

The learnt residual GP competes with rivals: itself plus a larger Matérn term, and plain GPs that
ignore the network. Each is also tried at an unknown level, at several scales and upside down. All
their hyperparameters are averaged by their probability given the support. The result is still one
GP, so it can go on absorbing data.
"""

import itertools
import math
from functools import cache

import torch
from torch import Tensor

from ..ovc.linalg import cholesky, inner, whiten
from ..ovc.prior import floored
from ..ovc.snapshot import detached
from ..ovc.stationary import squared_distance
from .residual import IGNORED, Hyperparameters, Outputs, ResidualGP, unit_matern
from .tasks import TaskBatch

MOST_EVIDENCE = 256
"""A long support settles the question well before its end, so only this many points are used."""

# The share of the learnt GP in each kernel, and the Matérn variance, noise and stretch it adds
_KERNELS = [
    (1.0, 0.0, 0.0, 1.0),
    *itertools.product([1.0], (0.01, 0.1, 1.0), [0.0], (1.0, 3.0, 9.0)),
    *itertools.product([0.0], [1.0], (1e-4, 3e-3, 0.03, 0.3), (0.25, 0.5, 1, 2, 4, 8, 16)),
]
NUM_KERNELS = len(_KERNELS)
_SCALES = (3, 1, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
# A task's scale, the variance of its level, and their chance for a rival and under `own_units`
_UNITS = [
    (1.0, 0.0, 0.5, 0.0),
    (-1.0, 1.0, 0.15, 0.0),
    *((scale, 1.0, 0.35 / len(_SCALES), 1 / len(_SCALES)) for scale in _SCALES),
]
_STRETCHES = sorted({kernel[-1] for kernel in _KERNELS})


@cache
@detached
def _tables(device: torch.device) -> tuple[Tensor, ...]:
    """`_KERNELS` and `_UNITS` by column, `_STRETCHES`, and each kernel's place among those."""
    kernels, units, stretches = (
        torch.tensor(table, dtype=torch.float64, device=device)
        for table in (_KERNELS, _UNITS, _STRETCHES)
    )
    places = torch.tensor([_STRETCHES.index(kernel[-1]) for kernel in _KERNELS], device=device)
    return kernels.mT[..., None, None], units.mT[..., None, None, None], stretches, places


def chance_of_novelty(num_tasks: int) -> float:
    """The prior probability that a new task is unlike so many past ones."""
    return max(2 / (num_tasks + 2), 0.02)


def evidence_size(num_points: int) -> int:
    """How many covariances `infer` holds for one target of one task."""
    return NUM_KERNELS * min(num_points, MOST_EVIDENCE) ** 2


def infer(gp: ResidualGP, shift: Tensor, support: Outputs, batch: TaskBatch) -> Hyperparameters:
    """The hyperparameters for prediction. Below, tensors are `units x kernels x T x m`."""
    y, mask = batch.y.double(), batch.mask
    learnt, count = gp(shift), mask.sum(1)
    if y.shape[1] > MOST_EVIDENCE:
        few = _canonical_sample(support.x, mask)
        support, y, mask = Outputs(*(t[few] for t in support)), y[few], mask[few]
    (share, extra, noise, stretch), (scale, level, as_rival, as_own), *_ = _tables(y.device)
    kernels = Hyperparameters(
        trust=share * learnt.trust,
        feature_variance=share * learnt.feature_variance + 1e-8 * (1 - share),
        matern_variance=share * learnt.matern_variance + extra,
        level_variance=learnt.level_variance,
        noise=share * learnt.noise + noise,
        stretch=learnt.stretch[None],  # of the first kernel; the rivals' are isotropic
    )
    confidence = gp.confidence.where(share > 0, 2.0)
    scores, roughness = _evidence(kernels, scale, level, confidence, support, y, mask)

    prior = (gp.novelty / NUM_KERNELS * as_rival).repeat(1, NUM_KERNELS, 1, 1)
    prior[:, :1] += (1 - gp.novelty) * as_own.where(gp.own_units, 1 - level)
    chances = (scores + prior.log()).flatten(0, 1).softmax(0).view_as(scores)
    factors = chances * roughness
    weights = (factors * scale.square()).sum(0)  # of each kernel
    matern = (weights * kernels.matern_variance).unsqueeze(-1)
    isotropic = (matern * stretch.unsqueeze(-1))[1:].sum(0) * math.sqrt(5 / support.x.shape[-1])
    average = Hyperparameters(
        trust=((chances * scale).sum(0) * kernels.trust).sum(0),
        feature_variance=(weights * kernels.feature_variance).sum(0),
        matern_variance=matern.sum(0).squeeze(-1),
        level_variance=(factors * level).sum((0, 1)) + weights.sum(0) * learnt.level_variance,
        noise=(weights * kernels.noise).sum(0),
        stretch=(matern[0] * learnt.stretch + isotropic) / matern.sum(0),
    )
    familiarity = chances[:, 0].sum(0).where(gp.own_units, chances[0, 0])
    return average.scaled(gp.calibration_at(count) ** familiarity)


def _canonical_sample(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """An index of some observed points of each task that does not depend on their order."""
    keys = (1e4 * x.sum(-1)).sin() + 3 * ~mask.any(-1)
    tasks = torch.arange(len(x), device=x.device).unsqueeze(-1)
    return tasks, keys.topk(MOST_EVIDENCE, largest=False).indices


def _covariances(kernels: Hyperparameters, support: Outputs) -> Tensor:
    """The `kernels x T x m x k x k` covariances of f, from one matrix of each kind."""
    x, _, features = support
    own = x.unsqueeze(1) * kernels.stretch[0].unsqueeze(-2)
    # The rivals' kernels depend on the distance alone.
    (*_, stretches, places), centred = _tables(x.device), x - x[:, :1]
    distances = squared_distance(centred, centred).relu_().mul_(5 / x.shape[-1]).sqrt_()
    stretched = stretches.view(-1, 1, 1, 1, 1) * distances.unsqueeze(1)
    isotropic = unit_matern(stretched.view(-1, 1), x.new_zeros(1, 1)).view_as(stretched)
    covariances = isotropic.expand(-1, -1, own.shape[1], -1, -1).index_select(0, places)
    covariances[0] = unit_matern(own, own)
    covariances.mul_(kernels.matern_variance[..., None, None])
    linear = inner(features, features).unsqueeze(1)
    return covariances.addcmul_(linear, kernels.feature_variance[..., None, None])


def _evidence(
    kernels: Hyperparameters,
    scale: Tensor,
    level: Tensor,
    confidence: Tensor,
    support: Outputs,
    y: Tensor,
    mask: Tensor,
) -> tuple[Tensor, Tensor]:
    """The log evidence of Student-t processes, and the expected factor on their variances.

    Each has the mean `scale * trust * network`, the covariance `scale² A + level 1 1ᵀ`, where A
    holds a kernel and its noise, and `confidence` degrees of freedom. One factor of A serves all.
    """
    covariances, seen, count = _covariances(kernels, support), mask.mT, mask.sum(1)
    noise = floored(kernels.noise.unsqueeze(-1), covariances.diagonal(0, -2, -1))
    covariances.diagonal(0, -2, -1).add_(noise.where(seen, IGNORED))
    lower = cholesky(covariances)
    columns = torch.stack([y.mT, support.values.mT, seen], dim=-2) * seen.unsqueeze(-2)
    pair, ones = whiten(columns, lower).split([2, 1], dim=-2)

    # Split the targets and the network's values into a constant, which the level may explain, and
    # the rest. The error of each unit is a combination of the two.
    precision = ones.square().sum(-1, keepdim=True) + 1e-100
    constants = (pair * ones).sum(-1, keepdim=True) / precision
    rest = pair - constants * ones
    (yy, gg), yg = rest.square().sum(-1).unbind(-1), rest.prod(-2).sum(-1)
    a, b, precision = 1 / scale, kernels.trust, precision[..., 0, 0]
    offset = a * constants[..., 0, 0] - b * constants[..., 1, 0]
    inflation = 1 + level * a.square() * precision
    squares = (a * (a * yy - 2 * b * yg) + b.square() * gg).clamp_min(0)
    squares = squares + offset.square() * precision / inflation
    half_log_det = (lower.diagonal(0, -2, -1).log() * seen).sum(-1) + count * scale.abs().log()
    half_log_det = half_log_det + inflation.log() / 2

    total = confidence + count
    score = torch.lgamma(total / 2) - torch.lgamma(confidence / 2) - count / 2 * confidence.log()
    score = score - half_log_det - total / 2 * torch.log1p(squares / confidence)
    return score, ((confidence + squares) / (total - 1).clamp_min(1)).where(count > 0, 1.0)
