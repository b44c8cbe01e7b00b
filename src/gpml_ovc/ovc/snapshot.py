"""Noticing that a module has changed, so that nothing computed from it is ever stale."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .cloning import submodules
from .linalg import full_precision

P = ParamSpec("P")
T = TypeVar("T")


class Snapshot:
    """The submodules of a module and the values of their tensors and plain attributes.

    Values have to be compared: `kernel.lengthscale = 0.3` changes neither a parameter's version
    counter nor its address. A copy of a module may share the `values` of the original's snapshot.
    """

    def __init__(self, module: nn.Module, values: list[Tensor] | None = None) -> None:
        self.modules, tensors = _contents(module)
        attributes = [
            (vars(owner), name, value)
            for owner in self.modules
            for name, value in vars(owner).items()
            if name[0] != "_" and not name.startswith("train")
        ]
        self.numbers = [entry for entry in attributes if isinstance(entry[2], int | float | str)]
        self.loose = [entry for entry in attributes if isinstance(entry[2], Tensor)]
        self.values = values or [part.detach().clone() for part in self._parts(tensors)]

    def matches(self, module: nn.Module) -> bool:
        modules, tensors = _contents(module)
        if modules != self.modules or any(
            contents.get(name) is not value for contents, name, value in self.numbers + self.loose
        ):
            return False
        return are_equal(self._parts(tensors), self.values)

    def _parts(self, tensors: list[Tensor]) -> list[Tensor]:
        """Square matrices, such as q(u)'s, as they are; and all else joined for one comparison."""
        squares: list[Tensor] = []
        others: list[Tensor] = []
        for tensor in tensors + [tensor for *_, tensor in self.loose]:
            is_square = tensor.dim() > 1 and 1 < tensor.shape[-1] == tensor.shape[-2]
            (squares if is_square else others).append(tensor)
        return [_flatten(others), *squares]


def are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether two snapshots' `values` are the same."""
    return len(first) == len(second) and all(
        a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
        for a, b in zip(first, second, strict=True)
    )


def _contents(root: nn.Module) -> tuple[list[nn.Module], list[Tensor]]:
    # This runs on every public call; `parameters()` and `buffers()` take four times as long.
    modules = submodules(root, skip=Distribution)
    tensors: list[Tensor | None] = []
    for module in modules:
        tensors += module._parameters.values()
        tensors += module._buffers.values()
    return modules[1:], [tensor for tensor in tensors if tensor is not None]


def _flatten(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.empty(0, device="cpu")
    device = tensors[0].device
    with torch.no_grad():
        try:
            return torch.cat([tensor.ravel() for tensor in tensors])
        except RuntimeError:  # some modules keep flags on the CPU
            return torch.cat([tensor.ravel().to(device) for tensor in tensors])


def detached(function: Callable[P, T]) -> Callable[P, T]:
    """Make lasting state: in full precision, with no graph, and usable in later graphs."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.inference_mode(False), torch.no_grad(), full_precision():
            return function(*args, **kwargs)

    return wrapper
