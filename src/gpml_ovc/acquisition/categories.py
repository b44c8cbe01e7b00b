"""Taking an inner maximum over every category.

`optimize_acqf_mixed` fixes the categorical columns of all points in a one-shot problem, the inner
maximisers included. Left so, a candidate would be valued as if no other category could be chosen.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from botorch.models.model import Model
from torch import Tensor

from .tools import categorical_columns, known_inputs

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
        cat_dims: Sequence[int] | Mapping[int, Sequence[float]] | None,
        rank: Callable[[Tensor], Tensor],
    ) -> "Categories | None":
        """None if there are no categorical columns. `rank` scores `n x d` points."""
        if cat_dims is None:
            cat_dims = categorical_columns(model)
        if not cat_dims:
            return None
        known = known_inputs(model).double()
        values = [
            known.new_tensor(cat_dims[i]) if isinstance(cat_dims, Mapping) else known[:, i].unique()
            for i in cat_dims
        ]
        combinations = torch.cartesian_prod(*values).view(-1, len(values))
        if not 0 < len(combinations) <= MAX_COMBINATIONS or not len(known):
            raise ValueError(
                f"Expected some data and 1 to {MAX_COMBINATIONS} combinations of categories, but "
                f"got {len(known)} rows and {len(combinations)}. Pass fewer as "
                f"cat_dims={{column: values}}."
            )
        is_categorical = torch.zeros_like(known[0], dtype=torch.bool)
        is_categorical[list(cat_dims)] = True
        trials = known.repeat(len(combinations), 1, 1)
        trials[..., list(cat_dims)] = combinations.unsqueeze(1)
        with torch.no_grad():
            return cls(
                is_categorical, torch.stack([points[rank(points).argmax()] for points in trials])
            )

    def spread(self, maximisers: Tensor) -> Tensor:
        """`... x 2C x d` choices: each maximiser in every combination, and the favourites.

        One maximiser can follow only one category's optimum. The favourites keep the others in
        play.
        """
        moved = self.favourites.where(self.is_categorical, maximisers.unsqueeze(-2))
        return torch.cat([moved, self.favourites.expand_as(moved)], dim=-2)
