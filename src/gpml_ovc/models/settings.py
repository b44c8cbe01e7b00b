"""What a model needs to go on, besides its modules and its state."""

import math
from dataclasses import dataclass, replace

from ..ovc.observer import METHODS
from ..ovc.stream import Policy
from .memory import MEMORY_SIZE


@dataclass(frozen=True)
class Settings:
    """The constructor's options, and two facts about the model's history.

    Attributes:
        policy: How inducing points are chosen.
        memory_size: The most raw rows kept for refits, or None to follow the model's size.
        half_life: The number of later rows after which a row counts half.
        site_method: How non-Gaussian rows become Gaussian sites.
        pinned: Whether the user's inducing points must stay, even in `fit`.
        provisional: Whether a model that started empty is still finding the scale of its data.
        scaled_on: How many of the first rows set the scales of the default modules.
        nugget: White noise in f, inherited from a converted variational model.
    """

    policy: Policy
    memory_size: int | None
    half_life: float = math.inf
    site_method: str = "natural"
    pinned: bool = False
    provisional: bool = False
    scaled_on: int = 0
    nugget: float = 0.0

    def __post_init__(self) -> None:
        if (self.memory_size or 0) < 0 or not self.half_life > 0 or self.site_method not in METHODS:
            raise ValueError(
                f"Expected a non-negative memory_size, a positive half_life and a site_method "
                f"among {METHODS}, but got {self.memory_size}, {self.half_life} and "
                f"{self.site_method!r}."
            )

    def capacity(self, num_inducing_points: int) -> int:
        """The most raw rows to hold. Placing M points well takes about 16 M rows."""
        automatic = max(MEMORY_SIZE, 16 * num_inducing_points)
        return automatic if self.memory_size is None else self.memory_size

    def numbers(self) -> list[float]:
        """For a state dict. Pivot weights are a function, so they are left out."""
        policy = self.policy
        return [
            *(policy.budget, policy.move, policy.margin, policy.num_recent, policy.by_usage),
            *(
                policy.tolerance or 0.0,
                -1 if self.memory_size is None else self.memory_size,
                0.0 if math.isinf(self.half_life) else self.half_life,
            ),
            *(METHODS.index(self.site_method), self.pinned, self.provisional),
            *(self.scaled_on, self.nugget),
        ]

    def with_numbers(self, numbers: list[float]) -> "Settings":
        budget, move, margin, num_recent, by_usage, tolerance, *rest = numbers
        memory_size, half_life, method, pinned, provisional, scaled_on, nugget = rest
        policy = replace(
            self.policy,
            budget=int(budget),
            move=bool(move),
            margin=margin,
            num_recent=int(num_recent),
            by_usage=bool(by_usage),
            tolerance=tolerance or None,
        )
        flags = bool(pinned), bool(provisional)
        return Settings(
            policy,
            None if memory_size < 0 else int(memory_size),
            half_life or math.inf,
            METHODS[int(method)],
            *flags,
            int(scaled_on),
            nugget,
        )
