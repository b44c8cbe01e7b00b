"""Reading a user's targets, whatever the likelihood, and finding them again among the rows held."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..ovc.arrays import ArrayLike, as_tensor, reject
from ..ovc.rows import Rows, as_rows
from . import outcomes
from .module_prior import Targets


def read(
    prior: Targets,
    x: Tensor,
    Y: ArrayLike,
    Yvar: ArrayLike | None,
    row_arguments: Mapping[str, ArrayLike],
    names: tuple[str, str] = ("Y", "Yvar"),
) -> Rows:
    """Checked rows in the units of the GP, from checked inputs. Missing targets stay, as NaN."""
    if prior.observer is None:
        if row_arguments:
            raise TypeError(
                f"Expected no keywords for a Gaussian likelihood, but got {sorted(row_arguments)}."
            )
        return outcomes.warp(prior.warps, as_rows(x, Y, Yvar, names))
    if Yvar is not None:
        raise ValueError(
            f"Expected no {names[1]}, as a {type(prior.observer.likelihood).__name__} sets the "
            f"noise itself. Leave it out, or use a Gaussian likelihood."
        )
    rows = _comparisons(x, Y, names[0]) if prior.is_pairwise else as_rows(x, Y, None, names)
    return prior.observer.label(outcomes.warp(prior.warps, rows), names[0], row_arguments)


def _comparisons(items: Tensor, pairs: ArrayLike, name: str) -> Rows:
    """Rows [winner, loser] whose target is 1. A pair with a NaN gets a missing target."""
    pairs, count = as_tensor(pairs, name, items.device), items.shape[-2]
    pairs = pairs.reshape(-1, 2) if pairs.shape in ((0,), (2,), (0, 1)) else pairs
    if pairs.dim() < 2 or pairs.shape[-1] != 2:
        raise ValueError(
            f"Expected {name} to be k x 2 comparisons, each the row numbers of a winner and a "
            f"loser, but got shape {tuple(pairs.shape)}."
        )
    missing = pairs.isnan().any(-1)
    valid = ((pairs >= 0) & (pairs < count) & (pairs == pairs.round())).all(-1)
    valid &= pairs[..., 0] != pairs[..., 1]
    expected = f"two different row numbers below {count}"
    reject(~(valid | missing), name, expected, pairs, "They index the inputs given with them.")
    batch = torch.broadcast_shapes(items.shape[:-2], pairs.shape[:-2])
    index = pairs.nan_to_num(0).long().flatten(-2).unsqueeze(-1).expand(*batch, -1, items.shape[-1])
    x = (
        items.expand(*batch, -1, -1)
        .gather(-2, index)
        .unflatten(-2, (pairs.shape[-2], 2))
        .flatten(-2)
    )
    y = torch.ones_like(x[..., 0]).masked_fill(missing, torch.nan)
    return Rows(x, y, x.new_full(x.shape[-2:-1], torch.nan))


def targets_of(rows: Rows) -> Tensor:
    """What was observed, which for a non-Gaussian row is not its site."""
    return rows.y if rows.labels is None else rows.labels[..., 0]


def find(wanted: Rows, held: Rows, num_seen: int, columns: list[int]) -> Tensor:
    """A mask of the held rows that are the wanted ones. Of equal rows, the newest goes first.

    Besides the inputs and the target, these `columns` of the labels must match.
    """
    found = torch.zeros_like(held.y, dtype=torch.bool)
    for i, (x, y) in enumerate(zip(wanted.x, targets_of(wanted), strict=True)):
        if y.isnan():
            continue
        same = (held.x == x).all(-1) & (targets_of(held) == y) & ~found if len(held) else found
        if held.labels is not None and wanted.labels is not None:
            same = same & (held.labels[:, columns] == wanted.labels[i, columns]).all(-1)
        matches = same.nonzero()
        if not len(matches):
            reason = "It was never absorbed, or not with exactly these values."
            if len(held) < num_seen:
                reason = f"Only {len(held)} of the {num_seen} rows seen can still be taken back."
            raise ValueError(
                f"Expected rows that the model holds, but row {i} (X = {x.tolist()}, Y = "
                f"{y.item()}) is not among them. {reason} Nothing was removed."
            )
        found[matches[-1]] = True
    return found
