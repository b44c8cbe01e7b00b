"""L-BFGS within a box, for a batch of independent problems, without leaving their device."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vecdot

MEMORY = 6
CHECK_EVERY = 10


def climb(
    function: Callable[[Tensor], Tensor],
    start: Tensor,
    bounds: Tensor,
    max_steps: int,
    flatness: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Local maxima of `function`, which maps `b x q x d` points to b values, and those values.

    A step is one evaluation of the whole batch. A problem whose trial is no better stays where it
    is and tries a shorter one next time, so none waits for another's line search.

    Args:
        function: Differentiable.
        start: `b x q x d`.
        bounds: `2 x d`.
        max_steps: The most evaluations after the first.
        flatness: `q x 1` guesses at the inverse curvature in each point, up to a common factor.
    """
    lower, upper = (bound.expand(start.shape[1:]).flatten() for bound in bounds)
    metric = (flatness * (bounds[1] - bounds[0]).square()).expand(start.shape[1:]).flatten()

    def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            value = function(x.requires_grad_().view(start.shape))
            (slope,) = torch.autograd.grad(value.sum(), x)
        value = value.detach().nan_to_num(-torch.inf, torch.inf, -torch.inf)
        return value.unsqueeze(-1), slope.nan_to_num(0, 0, 0)

    x = start.detach().flatten(1).clone()
    value, slope = evaluate(x.clone())
    moves, turns = x.new_zeros(2, MEMORY, *x.shape)  # s, and y scaled so that sᵀy = 1
    gains = x.new_zeros(MEMORY, len(x), 1)  # sᵀy before that scaling
    tiny, span = torch.finfo(x.dtype).tiny ** 0.5, (upper - lower).clamp_min(1e-30)
    scale = 0.05 / (metric * slope / span).abs().amax(-1, keepdim=True).clamp_min(tiny)
    rate, first, checked = torch.ones_like(value), value, value
    for step in range(1, max_steps + 1):
        is_free = torch.where(slope > 0, x < upper, x > lower)
        direction = _two_loop(slope * is_free, moves, turns, gains, scale * metric) * is_free
        # The curvature of other coordinates may point downhill once these are held at a bound.
        is_uphill = _dot(direction, slope) > 0
        direction = direction.where(is_uphill, scale * metric * slope * is_free)
        reach = (direction / span).abs().amax(-1, keepdim=True).clamp_min(0.5)
        trial = (x + rate * 0.5 / reach * direction).clamp(lower, upper)
        trial_value, trial_slope = evaluate(trial.clone())

        is_better, move, turn = trial_value > value, trial - x, (slope - trial_slope) * is_free
        gain = _dot(move, turn)
        is_concave = is_better & (gain > tiny)
        moves, turns, gains = (
            torch.cat([new[None], old[:-1]]).where(is_concave, old)
            for new, old in ((move, moves), (turn / gain, turns), (gain, gains))
        )
        bolder = torch.where(is_better & (reach == 0.5), 3 * scale, scale)
        scale = torch.where(is_concave, gain / _dot(turn, metric * turn).clamp_min(tiny), bolder)
        rate = torch.where(is_better, (4 * rate).clamp_max(1), rate / 4)
        x, slope = trial.where(is_better, x), trial_slope.where(is_better, slope)
        value = value.maximum(trial_value)
        if step % CHECK_EVERY == 0:
            if (value - checked <= 1e-4 * (value - first)).all():
                break
            checked = value
    return x.view(start.shape), value.squeeze(-1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return vecdot(a, b).unsqueeze(-1)


def _two_loop(slope: Tensor, moves: Tensor, turns: Tensor, gains: Tensor, base: Tensor) -> Tensor:
    """H g for the L-BFGS estimate H of the inverse curvature, from the diagonal one `base`."""
    shares = []
    for move, turn in zip(moves, turns, strict=True):
        shares.append(_dot(move, slope))
        slope = torch.addcmul(slope, shares[-1], turn, value=-1)
    direction, shares = base * slope, list(torch.stack(shares) / gains.where(gains > 0, 1))
    for i in reversed(range(MEMORY)):
        direction = torch.addcmul(direction, shares[i] - _dot(turns[i], direction), moves[i])
    return direction
