"""Cached tensors that stay differentiable in the parameters that they came from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def reuse(
    values: Sequence[Tensor], compute: Callable[[], Sequence[Tensor]], parameters: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Return `values`, which equal `compute()`, with a graph that reaches `parameters`.

    `compute` runs only if a backward pass asks for the parameters' gradients. Optimising an
    acquisition function never does, and no two passes share a graph.
    """
    return _Reuse.apply(values, compute, *parameters)


class _Reuse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Sequence[Tensor],
        compute: Callable[[], Sequence[Tensor]],
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.compute = compute
        ctx.save_for_backward(*parameters)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        parameters, twice = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            pairs = [
                (v, g) for v, g in zip(ctx.compute(), gradients, strict=True) if v.requires_grad
            ]
        if not pairs:
            return (None,) * (2 + len(parameters))
        values, weights = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            values, parameters, weights, allow_unused=True, create_graph=twice
        )
        return None, None, *found
