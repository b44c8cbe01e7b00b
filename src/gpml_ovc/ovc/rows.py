"""Observations, and the checks that turn a user's arrays into them."""

import datetime
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)

ArrayLike = Any
"""A tensor, a NumPy array, a data frame or series, a nested list or a number."""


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


def as_tensor(values: ArrayLike, name: str, device: torch.device | None) -> Tensor:
    """A float64 copy, so that nothing we keep changes when the caller reuses a buffer."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(_as_array(values, name))
    return values.to(device=device, dtype=torch.float64, copy=True)


def _as_array(values: ArrayLike, name: str) -> np.ndarray:
    """A new float64 array, with dates and durations in seconds, whichever unit they came in."""
    if hasattr(values, "columns") and hasattr(values, "items") and len(values.columns):
        columns = [_as_array(column, f"column {key!r} of {name}") for key, column in values.items()]
        return np.stack(columns, axis=-1)
    try:
        raw = np.asarray(values)
        if raw.dtype.kind in "mM":
            values = _in_seconds(raw)
        elif raw.dtype == object and any(isinstance(entry, _TIMES) for entry in raw.flat):
            values = np.frompyfunc(_entry_in_seconds, 1, 1)(raw)
        return np.array(values, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Expected {name} to be a rectangular array of numbers or dates, but got a "
            f"{type(values).__name__} that does not convert ({error}). Encode text as numbers."
        ) from error


def _in_seconds(times: Any) -> Any:
    return (times - times.dtype.type(0, "s")) / np.timedelta64(1, "s")


def _entry_in_seconds(entry: Any) -> Any:
    if not isinstance(entry, _TIMES):
        return entry
    if entry != entry:  # not a time
        return math.nan
    if isinstance(entry, datetime.datetime) and entry.tzinfo is not None:
        return entry.timestamp()
    is_duration = isinstance(entry, datetime.timedelta | np.timedelta64)
    return _in_seconds(np.timedelta64(entry) if is_duration else np.datetime64(entry))


def column_names(values: ArrayLike) -> tuple[str, ...]:
    """The names of a data frame's columns or of a row's entries, if they are distinct text."""
    if isinstance(values, Tensor) or not hasattr(values, "iloc"):
        return ()
    names = tuple(values.keys())
    is_named = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if is_named else ()


def by_name(values: ArrayLike, names: tuple[str, ...]) -> ArrayLike:
    """A data frame or a row of one, cut to the named columns. Anything else is left as it is."""
    given = column_names(values) if names else ()
    if not given or given == names or (values.ndim == len(names) == 1 and names[0] not in given):
        return values
    if missing := [name for name in names if name not in given]:
        raise ValueError(
            f"Expected the columns {list(names)} that the model was built on, but {missing} are "
            "missing. Rename them, or pass an array to match columns by position."
        )
    return values[list(names)]


def as_inputs(
    values: ArrayLike, name: str, width: int | None, device: torch.device | None
) -> Tensor:
    """Finite inputs, `... x n x d`. A flat vector is one row if d > 1, and a column otherwise."""
    x = as_tensor(values, name, device)
    if x.dim() < 2:
        is_column = width in (None, 1) or not x.numel()
        x = x.reshape(x.numel(), width or 1) if is_column else x.reshape(1, -1)
    if width is not None and x.shape[-1] != width:
        raise ValueError(
            f"Expected {name} to have {width} columns, like the model's inputs, but got shape "
            f"{tuple(np.shape(values))}. Pass one row per point."
        )
    if not is_finite(x):
        reject(~x.isfinite().all(-1), name, "finite", x, "Drop or impute that row.")
    return x


def as_bounds(values: ArrayLike, device: torch.device | None) -> Tensor:
    """A checked `2 x d` box. A floating-point tensor keeps its dtype."""
    bounds = as_inputs(values, "bounds", None, device)
    if bounds.shape[:-1] != (2,) or not (bounds[0] <= bounds[1]).all():
        raise ValueError(f"Expected 2 x d bounds, the lower first, but got {bounds.tolist()}.")
    is_float = isinstance(values, Tensor) and values.is_floating_point()
    return bounds.to(values.dtype) if is_float else bounds


def as_column(
    values: ArrayLike, name: str, x: Tensor, flat: bool = False, broadcast: bool = False
) -> Tensor:
    """One number per row of `x`, `... x n`, from an array with or without an output dimension.

    Args:
        values: The array.
        name: Its name in error messages.
        x: The inputs that it belongs to.
        flat: Whether to read an ambiguous shape as `... x n` rather than `... x n x 1`.
        broadcast: Whether one number may stand for all rows.
    """
    column = as_tensor(values, name, x.device)
    shape, n = tuple(column.shape), x.shape[-2]
    lengths = (n, 1) if broadcast else (n,)
    has_output_dim = column.dim() > 1 and shape[-1] == 1 and shape[-2] in lengths
    if has_output_dim and not (flat and shape[-1] == n):
        column = column.squeeze(-1)
    elif not column.dim():
        column = column.unsqueeze(-1)
    batches = zip(reversed(column.shape[:-1]), reversed(x.shape[:-2]), strict=False)
    if column.shape[-1] not in lengths or any(a != b and 1 not in (a, b) for a, b in batches):
        raise ValueError(
            f"Expected {name} to hold one value for each row of the inputs, which have shape "
            f"{tuple(x.shape)}, but got shape {shape}. Pass shape ({n},) or ({n}, 1), with any "
            "batch dimensions in front."
        )
    return column if column.shape[-1] == n else column.expand(*column.shape[:-1], n)


def as_noise(
    values: ArrayLike, name: str, x: Tensor, y: Tensor | None = None, flat: bool = False
) -> Tensor:
    """Noise variances, `... x n`. Those of rows whose target `y` is missing are ignored."""
    noise = as_column(values, name, x, flat, broadcast=True)
    invalid = ~((noise >= 0) & (noise < math.inf))
    if invalid.any():
        remedy = "It is a variance; to skip a row, make its target NaN."
        wrong = invalid if y is None else invalid & ~y.isnan()
        reject(wrong, name, "finite and non-negative", noise.expand(wrong.shape), remedy)
        noise = noise.masked_fill(invalid, 1.0)
    return noise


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


def is_finite(values: Tensor) -> bool:
    """A quick test, which an overflow can fail too: look closer if it does."""
    return math.isfinite(values.detach().sum().item())


def reject(wrong: Tensor, name: str, expected: str, values: Tensor, remedy: str) -> None:
    """Raise an error that names the first row flagged in `wrong` (`... x n`), if there is one."""
    if not wrong.any():
        return
    *batch, row = wrong.nonzero()[0].tolist()
    place = f"row {row}" + (f" of batch {tuple(batch)}" if batch else "")
    others = f" ({int(wrong.sum())} rows in all)" if wrong.sum() > 1 else ""
    raise ValueError(
        f"Expected {name} to be {expected}, but {place} is {values[(*batch, row)].tolist()}"
        f"{others}. {remedy}"
    )
