"""Turning a user's arrays, frames and lists into checked float64 tensors."""

import datetime
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)

ArrayLike = Any
"""A tensor, a NumPy array, a data frame or series, a nested list or a number."""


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
