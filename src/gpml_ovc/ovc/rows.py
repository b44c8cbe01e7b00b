"""Observations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count, takewhile

import torch
from torch import Tensor

from .arrays import ArrayLike, as_column, as_noise, is_finite, reject


@dataclass(frozen=True)
class Rows:
    """Gaussian observations of f, in float64. The batch shapes of the fields broadcast.

    Under another likelihood, y and noise are each row's site, and `labels` what was observed.
    """

    x: Tensor  # ... x n x d; twice as wide for a comparison of two points
    y: Tensor  # ... x n
    noise: Tensor  # ... x n variances; NaN stands for the likelihood's own, or for no site yet
    labels: Tensor | None = None  # ... x n x k
    weight: Tensor | None = None  # n factors on the log likelihood, which fade with age

    @classmethod
    def empty(cls, like: Tensor) -> "Rows":
        """No rows, with the width and device of the inputs `like`."""
        x = like.new_empty((0, like.shape[-1]), dtype=torch.float64)
        return cls(x, x.new_empty(0), x.new_empty(0))

    def __len__(self) -> int:
        return self.x.shape[-2]

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        labels = None if self.labels is None else self.labels[..., index, :]
        weight = None if self.weight is None else self.weight[index]
        return Rows(
            self.x[..., index, :], self.y[..., index], self.noise[..., index], labels, weight
        )

    def __add__(self, other: "Rows") -> "Rows":
        """These unbatched rows followed by others."""
        if not len(self) or not len(other):
            return other if len(other) else self
        x, y, noise = (
            torch.cat([getattr(self, name), getattr(other, name)]) for name in ("x", "y", "noise")
        )

        def join(name: str, filler: float) -> Tensor | None:
            parts = [getattr(rows, name) for rows in (self, other)]
            if (like := parts[0] if parts[1] is None else parts[1]) is None:
                return None
            filled = (like.new_full((len(rows), *like.shape[1:]), filler) for rows in (self, other))
            return torch.cat(
                [full if part is None else part for part, full in zip(parts, filled, strict=True)]
            )

        return Rows(x, y, noise, join("labels", math.nan), join("weight", 1.0))

    @property
    def batch_shape(self) -> torch.Size:
        if self.x.dim() == 2 and self.noise.dim() == 1:
            return self.y.shape[:-1]
        return torch.broadcast_shapes(self.x.shape[:-2], self.y.shape[:-1], self.noise.shape[:-1])

    def faded(self, factor: float) -> "Rows":
        weight = torch.ones_like(self.y) if self.weight is None else self.weight
        return replace(self, weight=(weight * factor).clamp_min(1e-60))

    def unpaired(self, width: int) -> "Rows":
        """A row for each point of width `width`: two for a comparison, each with its noise."""
        if self.x.shape[-1] == width:
            return self
        twice = self[torch.arange(len(self), device=self.x.device).repeat_interleave(2)]
        return replace(twice, x=self.x.unflatten(-1, (2, width)).flatten(-3, -2))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        return replace(self, **{k: function(v) for k, v in vars(self).items() if v is not None})

    def detach(self) -> "Rows":
        return self.map(Tensor.detach)

    def named(self, prefix: str) -> dict[str, Tensor]:
        """The tensors, as entries of a state dict. NaN, which equals nothing, is written as -1."""
        tensors = {**vars(self), "noise": self.noise.nan_to_num(-1)}
        return {prefix + name: tensor for name, tensor in tensors.items() if tensor is not None}

    @classmethod
    def from_named(cls, tensors: Mapping[str, Tensor], prefix: str) -> "Rows":
        x, y, noise = (tensors[prefix + name] for name in ("x", "y", "noise"))
        optional = (tensors.get(prefix + name) for name in ("labels", "weight"))
        return cls(x, y, noise.masked_fill(noise < 0, math.nan), *optional)

    @classmethod
    def sequence_from_named(cls, tensors: Mapping[str, Tensor], prefix: str) -> tuple["Rows", ...]:
        """The rows saved under `prefix` followed by "0.", "1." and so on."""
        stems = takewhile(lambda stem: stem + "x" in tensors, (f"{prefix}{i}." for i in count()))
        return tuple(cls.from_named(tensors, stem) for stem in stems)


def as_rows(
    x: Tensor, y: ArrayLike, noise: ArrayLike | None, names: tuple[str, str], flat: bool = False
) -> Rows:
    """Checked observations at checked inputs. Missing targets stay, as NaN."""
    y = as_column(y, names[0], x, flat)
    if not is_finite(y):
        reject(y.isinf(), names[0], "finite", y, "Correct it, or use NaN to skip the row.")
    if noise is None:
        return Rows(x, y, x.new_full(x.shape[-2:-1], math.nan))
    return Rows(x, y, as_noise(noise, names[1], x, y, flat))


def observed(rows: Rows) -> Rows:
    """The rows whose target is not NaN. In a batch, the others get no weight instead."""
    if is_finite(rows.y):
        return rows
    missing = rows.y.isnan()
    if not rows.batch_shape:
        return rows[~missing]
    return replace(
        rows, y=rows.y.masked_fill(missing, 0.0), noise=torch.where(missing, 1e100, rows.noise)
    )


def require_unbatched(rows: Rows, action: str) -> None:
    """Refuse rows with batch dimensions."""
    if rows.batch_shape:
        raise ValueError(
            f"{action} expects one set of rows (n x d inputs, n targets), but got batch shape "
            f"{tuple(rows.batch_shape)}. Flatten the batch, or condition on it to get a new model."
        )
