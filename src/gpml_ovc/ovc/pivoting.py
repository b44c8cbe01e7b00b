"""Choosing inducing points by pivoted Cholesky."""

import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from .linalg import JITTER, cholesky, eye_like, serial_blas, whiten

MARGIN = 3.0
"""A newcomer's residual variance must be this many times an incumbent's. The paper's rule is 1."""

HORIZON = 32.0
"""How far the newest rows' distribution is expected to last, in typical usages of one point."""


def select_pivots(
    covariance: Tensor,
    count: int,
    num_incumbents: int = 0,
    margin: float = MARGIN,
    weights: Tensor | None = None,
) -> Tensor:
    """Greedily pick the points of largest weighted residual variance.

    Args:
        covariance: The `n x n` kernel matrix of the candidates, incumbents first.
        count: How many to pick. No point is dropped for being redundant while there is room.
        num_incumbents: How many of the first candidates are inducing points already.
        margin: The factor by which incumbents' residual variances are multiplied.
        weights: `n` non-negative factors on the residual variances.

    Returns:
        `min(count, n)` indices, in the order picked.
    """
    priority = torch.ones_like(covariance[0]) if weights is None else weights / weights.max()
    priority[:num_incumbents] *= margin
    # The residual variances of D K D are those of K times D².
    scale = priority.clamp_min(1e-30).sqrt()
    weighted = (covariance * scale * scale.unsqueeze(-1)).to(torch.float64).numpy(force=True)
    with serial_blas():
        pivots = dpstrf(weighted.T, tol=0.0, lower=1, overwrite_a=1)[1]
    return torch.as_tensor(pivots[:count] - 1, dtype=torch.long, device=covariance.device)


def usage_weights(
    lower: Tensor,
    root: Tensor,
    features: Tensor,
    covariance: Tensor,
    precision: Tensor,
    margin: float = MARGIN,
) -> Tensor:
    """Weights that make a residual variance count for as many rows as depend on it.

    Unweighted pivots chase outliers, which have much variance and explain nothing else, and drop
    well-placed points for them. An incumbent's usage is Σ a(x)² / σ² over all rows, where
    a(x) = K_uu⁻¹ k(Z, x) interpolates f(x) from u: times its residual variance, that is what the
    bound's trace term loses without it. A newcomer's usage is the same sum over the new rows,
    extrapolated to the rows yet to come, and no more than a typical incumbent's priority.

    Args:
        lower: L.
        root: W, the root of q(v).
        features: The `n x M` features of the new rows.
        covariance: Their `n x n` kernel matrix.
        precision: Their 1 / σ².
        margin: That of `select_pivots`.

    Returns:
        `M + n` weights, for the incumbents and then the new rows.
    """
    # diag(L⁻ᵀ C̃ L⁻¹), with C̃ = (W Wᵀ)⁻¹ - I
    inverse = torch.linalg.solve_triangular(lower, eye_like(lower), upper=False)
    past = torch.linalg.solve(root, inverse).square().sum(0) - inverse.square().sum(0)
    incumbents = past.clamp_min(0) + precision @ (features @ inverse).square()
    incumbents = incumbents + 1e-3 * precision.median()

    residual = covariance - features @ features.mT
    variance = torch.maximum(residual.diagonal(), JITTER * covariance.diagonal() + 1e-300)
    others = precision @ (residual / variance).fill_diagonal_(0).square()
    typical = incumbents.median()
    horizon = (HORIZON * typical / precision.sum()).clamp_min(1)
    return torch.cat([incumbents, (precision + horizon * others).clamp_max(margin * typical)])


def num_needed(covariance: Tensor, pivots: Tensor, noise: Tensor, tolerance: float) -> int:
    """How many of the pivots pay their way, judged on the last `len(noise)` candidates.

    The bound falls short of the evidence by about ½ Σ log(1 + unexplained variance / σ²). We stop
    when that is a small share of its value with no inducing points, in the spirit of VIPS
    (Pescador-Barrios et al., 2025).
    """
    variance, across = covariance.diagonal()[-len(noise) :], covariance[-len(noise) :, pivots]
    explained = whiten(across, cholesky(covariance[pivots][:, pivots])).square().cumsum(-1)
    gaps = torch.log1p((variance.unsqueeze(-1) - explained).clamp_min(0) / noise.unsqueeze(-1)).sum(
        0
    )
    return int((gaps > tolerance * torch.log1p(variance / noise).sum()).sum()) + 1


def sample_priority(index: Tensor) -> Tensor:
    """A number in [0, 1) for each row number. The rows of the k least are an even sample.

    Multiples of the golden ratio spread evenly at every k, fall in step with no period in the
    data, and leave the global random state alone.
    """
    return (index.to(torch.float64) * 0.6180339887498949).frac()


def even_sample(size: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` increasing indices, spread evenly over `range(size)`."""
    index = torch.arange(size, device=device)
    if size <= count:
        return index
    return sample_priority(index).topk(count, largest=False).indices.sort().values
