"""Outcome transforms that warp the targets, such as `Log`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from botorch.models.transforms.outcome import OutcomeTransform
from torch import Tensor

from ..ovc.arrays import reject
from ..ovc.rows import Rows


def warp(warps: Sequence[OutcomeTransform], rows: Rows, train: bool = False) -> Rows:
    """The rows in the units of the GP. With `train`, the transforms first learn from them."""
    if not warps:
        return rows
    unknown = rows.noise.isnan()
    y, noise = rows.y.unsqueeze(-1), None if unknown.all() else rows.noise.unsqueeze(-1)
    for transform in warps:
        y, noise = (transform.train() if train else transform)(y, noise, X=rows.x)
        if train:
            transform.eval()
    y = y.squeeze(-1)
    expected = "in the domain of the outcome transform"
    reject(~(y.isfinite() | rows.y.isnan()), "Y", expected, rows.y, "Use NaN to skip the row.")
    return replace(rows, y=y, noise=rows.noise if noise is None else noise.squeeze(-1))


def unwarp(warps: Sequence[OutcomeTransform], x: Tensor | None, y: Tensor) -> Tensor:
    """Values of the GP in the user's units."""
    for transform in reversed(warps):
        y = transform.untransform(y.unsqueeze(-1), X=x)[0].squeeze(-1)
    return y


def log_slope(warps: Sequence[OutcomeTransform], rows: Rows) -> Tensor | float:
    """log |d warp(y) / dy|, which turns a density over warped targets into one over raw targets."""
    if not warps:
        return 0.0
    with torch.inference_mode(False), torch.enable_grad():
        y = rows.y.detach().clone().requires_grad_()
        (slope,) = torch.autograd.grad(warp(warps, replace(rows, y=y)).y.nansum(), y)
    return slope.abs().log()
