"""Choosing inducing points by pivoted Cholesky."""

import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor
from torch.nn.functional import pad

from .linalg import JITTER, invert_lower, serial_blas

MARGIN = 3.0
"""A newcomer's residual variance must be this many times an incumbent's. The paper's rule is 1."""

HORIZON = 32.0
"""How far the newest rows' distribution is expected to last, in typical usages of one point."""


class Pivoting:
    """Greedily picks the points of largest weighted residual variance.

    Args:
        covariance: The `n x n` kernel matrix of the candidates, incumbents first.
        num_incumbents: How many of the first candidates are inducing points already.
        margin: The factor by which incumbents' residual variances are multiplied.
        weights: `n` non-negative factors on the residual variances.

    Attributes:
        order: All n indices, in the order picked. No point is dropped for being redundant.
    """

    def __init__(
        self,
        covariance: Tensor,
        num_incumbents: int = 0,
        margin: float = MARGIN,
        weights: Tensor | None = None,
    ) -> None:
        priority = torch.ones_like(covariance[0]) if weights is None else weights / weights.max()
        priority[:num_incumbents] *= margin
        # The residual variances of D K D are those of K times D².
        self._variance, self._scale = covariance.diagonal(), priority.clamp_min(1e-30).sqrt()
        weighted = (covariance * self._scale).mul_(self._scale.unsqueeze(-1)).to(torch.float64)
        with serial_blas():
            factor, pivots, rank, _ = dpstrf(
                weighted.numpy(force=True).T, tol=0.0, lower=1, overwrite_a=1
            )
        self._steps = factor.T[:rank]  # the Cholesky factor's columns, from the diagonal on
        self.order = torch.as_tensor(pivots - 1, dtype=torch.long, device=covariance.device)

    def num_needed(self, most: int, noise: Tensor, tolerance: float) -> int:
        """How many pivots pay their way, judged on the last `len(noise)` candidates.

        The bound falls short of the evidence by about ½ Σ log(1 + unexplained variance / σ²). We
        stop when that is a small share of its value with no inducing points, in the spirit of VIPS
        (Pescador-Barrios et al., 2025).
        """
        precision = pad(noise.reciprocal(), (len(self.order) - len(noise), 0))
        ratio, unit = (self._variance * precision)[self.order], precision / self._scale.square()
        explained = torch.as_tensor(self._steps[:most], device=noise.device).triu()
        explained = explained.square_().cumsum_(0).mul_(-unit[self.order])
        gaps = explained.add_(ratio).clamp_min_(0).log1p_().sum(-1)
        return int((gaps > tolerance * ratio.log1p().sum()).sum()) + 1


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
        margin: That of `Pivoting`.

    Returns:
        `M + n` weights, for the incumbents and then the new rows.
    """
    # diag(L⁻ᵀ C̃ L⁻¹), with C̃ = (W Wᵀ)⁻¹ - I
    inverse = invert_lower(lower)
    past = torch.linalg.solve(root, inverse).square().sum(0) - inverse.square().sum(0)
    incumbents = past.clamp_min(0) + precision @ (features @ inverse).square()
    incumbents = incumbents + 1e-3 * precision.median()

    residual = covariance - features @ features.mT
    variance = torch.maximum(residual.diagonal(), JITTER * covariance.diagonal() + 1e-300)
    others = precision @ (residual / variance).fill_diagonal_(0).square()
    typical = incumbents.median()
    horizon = (HORIZON * typical / precision.sum()).clamp_min(1)
    return torch.cat([incumbents, (precision + horizon * others).clamp_max(margin * typical)])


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
