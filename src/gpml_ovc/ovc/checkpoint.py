"""State-dict hooks of `OVCVariationalStrategy`.

A strategy that holds no exact rows saves just the stock keys, so checkpoints pass both ways.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .distribution import OVCVariationalDistribution, from_stock_parameters
from .rows import Rows

if TYPE_CHECKING:
    from .strategy import OVCVariationalStrategy


def save(
    strategy: "OVCVariationalStrategy", state: dict[str, Tensor], prefix: str, metadata: Any
) -> None:
    """Add the exact rows, and how many came before them."""
    if strategy._exact_rows:
        state[f"{prefix}num_folded"] = strategy.inducing_points.new_tensor(
            strategy._num_folded, dtype=torch.long
        )
    for i, rows in enumerate(strategy._exact_rows):
        named = rows.detach().named(f"{prefix}exact_rows.{i}.")
        state.update({name: tensor.clone() for name, tensor in named.items()})


def load(
    strategy: "OVCVariationalStrategy", state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Take the exact rows, and make room for a checkpoint of another size or distribution."""
    points = state.get(f"{prefix}inducing_points")
    if points is None:  # a partial load that leaves the strategy alone
        return
    device = strategy.inducing_points.device
    if points.shape[-1] == strategy.inducing_points.shape[-1]:
        resize(strategy, points.shape[-2])

    strategy._num_folded = int(state.pop(f"{prefix}num_folded", 0))
    keys = [key for key in state if key.startswith(f"{prefix}exact_rows.")]
    saved = {key: state.pop(key).to(device, torch.float64, copy=True) for key in keys}
    strategy._exact_rows = Rows.sequence_from_named(saved, f"{prefix}exact_rows.")

    if isinstance(strategy._variational_distribution, OVCVariationalDistribution):
        stem = f"{prefix}_variational_distribution."
        saved = {key[len(stem) :]: state.pop(key) for key in list(state) if key.startswith(stem)}
        state.pop(f"{prefix}unrounded", None)
        state.update({stem + name: value for name, value in from_stock_parameters(saved).items()})

    for name in ("correlation_root", "unrounded"):
        value = state.get(prefix + name)
        setattr(strategy, name, None if value is None else torch.empty_like(value, device=device))


def resize(strategy: "OVCVariationalStrategy", size: int) -> None:
    """Reshape the parameters for `size` inducing points, leaving their values to be set."""
    distribution, points = strategy._variational_distribution, strategy.inducing_points
    if size == points.shape[-2]:
        return
    strategy._policy = replace(strategy._policy, budget=size)
    distribution.num_inducing_points = size
    batch = distribution.batch_shape
    shapes = [(p, (*batch, *[size] * (p.dim() - len(batch)))) for p in distribution.parameters()]
    for tensor, shape in [*shapes, (points, (*points.shape[:-2], size, points.shape[-1]))]:
        tensor.data, tensor.grad = tensor.new_zeros(shape), None
