"""A trust region for optimisation in many dimensions (TuRBO; Eriksson et al., 2019)."""

import math

import torch
from botorch.models.model import Model
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..ovc.arrays import ArrayLike, as_bounds, as_inputs, by_name, column_names
from ..ovc.rows import as_rows, observed


class TrustRegion:
    """A box around the best point so far, which grows on success and shrinks on failure.

    Args:
        bounds: The `2 x d` search space.
        length: The box's starting side, as a share of the space.
        min_length: Below this, `is_collapsed` is true: start afresh.
        max_length: The most that it grows to.
        successes_to_grow: Improving batches in a row that double the side. It is halved after
            max(4, d) points in a row that do not improve.

    Attributes:
        best_x: The best point that `update` has seen.
        best_y: Its value. Larger is better.
    """

    def __init__(
        self,
        bounds: ArrayLike,
        length: float = 0.8,
        min_length: float = 2**-7,
        max_length: float = 1.6,
        successes_to_grow: int = 10,
    ) -> None:
        box = as_bounds(bounds, None)
        self.bounds, self._dtype = box.double(), box.dtype
        self.length, self.min_length, self.max_length = length, min_length, max_length
        self.successes_to_grow, self.successes, self.failures = successes_to_grow, 0, 0
        self.best_x, self.best_y = self.bounds.mean(0), -math.inf
        self._worst_y, self._columns = math.inf, column_names(bounds)

    @property
    def is_collapsed(self) -> bool:
        """Whether the box has shrunk so far that the search should start afresh."""
        return self.length < self.min_length

    def update(self, X: ArrayLike, Y: ArrayLike) -> "TrustRegion":
        """Take in a batch of results. A NaN counts as a failure, and the first batch as neither."""
        if not self._columns and hasattr(X, "columns"):
            self._columns = column_names(X)
        x = as_inputs(by_name(X, self._columns), "X", self.bounds.shape[-1], self.bounds.device)
        rows, before = observed(as_rows(x, Y, None, ("Y", "Yvar"))).detach(), self.best_y
        if len(rows):
            self._worst_y = min(self._worst_y, rows.y.min().item())
        if len(rows) and rows.y.max() > before:
            self.best_x, self.best_y = rows.x[rows.y.argmax()], rows.y.max().item()
        if math.isinf(before):
            return self
        # TuRBO's margin is a share of |best|, which a large offset in the targets would inflate.
        if self.best_y > before + 1e-3 * min(abs(before), before - self._worst_y):
            self.successes, self.failures = self.successes + 1, 0
        else:
            self.successes, self.failures = 0, self.failures + len(x)
        if self.successes >= self.successes_to_grow:
            self.length, self.successes = min(2 * self.length, self.max_length), 0
        elif self.failures >= max(4, x.shape[-1]):
            self.length, self.failures = self.length / 2, 0
        return self

    def box(self, model: Model | None = None) -> Tensor:
        """The `2 x d` bounds of the region, stretched along the model's long length-scales."""
        lower, upper = self.bounds
        shape = (_lengthscales(model, self.bounds) / (upper - lower)).log()
        shape = shape.where(lower < upper, torch.nan)  # equal bounds fix a column
        half = self.length / 2 * (upper - lower) * (shape - shape.nanmean()).exp().nan_to_num(0)
        return (
            torch.stack([self.best_x - half, self.best_x + half])
            .clamp(lower, upper)
            .to(self._dtype)
        )

    def candidates(self, model: Model | None = None, count: int = 5000) -> Tensor:
        """Sobol points in the box, each differing from the best point in about 20 coordinates."""
        (lower, upper), width = self.box(model), self.bounds.shape[-1]
        unit = SobolEngine(width, scramble=True).draw(count, dtype=lower.dtype).to(lower.device)
        keys = torch.rand_like(unit)
        changed = (keys < 20 / width) | (keys == keys.amin(-1, keepdim=True))
        return (lower + (upper - lower) * unit).where(changed, self.best_x.to(lower))


def _lengthscales(model: Model | None, bounds: Tensor) -> Tensor:
    """In raw units. The ranges stand in if the kernel has no length-scale per input."""
    kernel, ranges = getattr(model, "covar_module", None), bounds[1] - bounds[0]
    lengthscale = getattr(getattr(kernel, "base_kernel", kernel), "lengthscale", None)
    if lengthscale is None or lengthscale.numel() != len(ranges):
        return ranges
    if (transform := getattr(model, "input_transform", None)) is None:
        return lengthscale.detach().flatten().to(ranges)
    lower, upper = transform.preprocess_transform(bounds.to(lengthscale)).detach()
    return (lengthscale.detach().flatten() / (upper - lower).abs()).to(ranges) * ranges
