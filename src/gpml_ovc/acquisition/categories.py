"""Taking an inner maximum over every category.

`optimize_acqf_mixed` fixes the categorical columns of all points in a one-shot problem, the inner
maximisers included. Left so, a candidate would be valued as if no other category could be chosen.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from botorch.models.model import Model
from torch import Tensor

from ..models.construction import column_numbers
from .tools import column_names_of, known_inputs

CatDims = Sequence[int | str] | Mapping[Any, Sequence[float]]

MAX_COMBINATIONS = 256


@dataclass(frozen=True)
class Categories:
    """The C combinations of categories, each with the best point known to have it."""

    is_categorical: Tensor  # d
    favourites: Tensor  # C x d

    @classmethod
    def of(
        cls,
        model: Model,
        cat_dims: CatDims,
        rank: Callable[[Tensor], Tensor],
    ) -> "Categories":
        """`rank` scores `n x d` points."""
        known, names = known_inputs(model), column_names_of(model)
        columns = list(column_numbers(list(cat_dims), names))
        values = [
            known.new_tensor(cat_dims[key])
            if isinstance(cat_dims, Mapping)
            else known[:, i].unique()
            for key, i in zip(cat_dims, columns, strict=True)
        ]
        combinations = torch.cartesian_prod(*values).view(-1, len(values))
        if not 0 < len(combinations) <= MAX_COMBINATIONS or not len(known):
            raise ValueError(
                f"Expected some data and 1 to {MAX_COMBINATIONS} combinations of categories, but "
                f"got {len(known)} rows and {len(combinations)}. Pass fewer as "
                f"cat_dims={{column: values}}."
            )
        is_categorical = torch.zeros_like(known[0], dtype=torch.bool)
        is_categorical[columns] = True
        trials = known.repeat(len(combinations), 1, 1)
        trials[..., columns] = combinations.unsqueeze(1)
        with torch.no_grad():
            favourites = torch.stack([points[rank(points).argmax()] for points in trials])
        return cls(is_categorical, favourites.double())

    def spread(self, maximisers: Tensor) -> Tensor:
        """`... x 2C x d` choices: each maximiser in every combination, and the favourites.

        One maximiser can follow only one category's optimum. The favourites keep the others in
        play.
        """
        moved = self.favourites.where(self.is_categorical, maximisers.unsqueeze(-2))
        return torch.cat([moved, self.favourites.expand_as(moved)], dim=-2)
