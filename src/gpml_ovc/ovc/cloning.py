"""Copying modules several times faster than `copy.deepcopy`, and moving them only if need be.

Most of deepcopy's time on a module goes to its dozen empty tables of hooks and to the storage of
tiny tensors. Whatever is not plainly a module, a container or a tensor is still left to deepcopy.
"""

from collections import OrderedDict
from collections.abc import Iterable
from copy import deepcopy
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeVar

import gpytorch
import torch
from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook

T = TypeVar("T")

_ATOMS = frozenset(
    {type(None), bool, int, float, str, torch.Size, FunctionType, BuiltinFunctionType}
)
_TABLES = {k: type(v) for k, v in vars(gpytorch.Module()).items() if isinstance(v, dict | set)}
_PLAIN_METHODS = (object.__new__, object.__reduce__, object.__reduce_ex__)
_PLAIN_MOVERS = (nn.Module._apply, gpytorch.constraints.Interval._apply)


def clone(value: T, stand_ins: Iterable[tuple[object, object]] = ()) -> T:
    """A deep copy. Parts that the original shares are shared in the copy too.

    Each of the `stand_ins` is a part, and what the copy is to hold in its place.
    """
    return _clone(value, {id(part): stand_in for part, stand_in in stand_ins})


def _clone(value: Any, memo: dict[int, Any]) -> Any:
    kind: Any = type(value)
    if kind in _ATOMS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is dict or kind is OrderedDict:
        table = memo[id(value)] = kind()
        for key, entry in value.items():
            table[key if type(key) in _ATOMS else deepcopy(key, memo)] = _clone(entry, memo)
        return table
    if kind is Tensor and not (value.requires_grad or vars(value)):
        return memo.setdefault(id(value), value.clone())
    if kind is nn.Parameter:
        return value.__deepcopy__(memo)
    if kind is list:
        entries = memo[id(value)] = []
        entries += [_clone(entry, memo) for entry in value]
        return entries
    if kind is tuple:
        return memo.setdefault(id(value), tuple([_clone(entry, memo) for entry in value]))
    if kind is MethodType:
        return MethodType(value.__func__, _clone(value.__self__, memo))
    if _copies_plainly(kind) and type(state := value.__getstate__()) is dict:
        module = memo[id(value)] = object.__new__(kind)
        memo.setdefault(id(memo), []).append(state)  # as deepcopy does, so that no id is reused
        contents = state.copy()
        for name, entry in state.items():
            if _TABLES.get(name) is type(entry) and not entry:
                contents[name] = type(entry)()
            elif type(entry) not in _ATOMS:
                contents[name] = _clone(entry, memo)
        module.__setstate__(contents)
        return module
    copy = deepcopy(value, memo)
    if isinstance(value, torch.jit.ScriptModule):  # its copies are not parameters of their own
        for original, parameter in zip(value.parameters(), copy.parameters(), strict=True):
            parameter.detach_().requires_grad_(original.requires_grad)
    return copy


@lru_cache(maxsize=256)
def _copies_plainly(kind: Any) -> bool:
    """Whether it is a module or hook that deepcopy would rebuild from its state alone."""
    return (
        issubclass(kind, nn.Module | _WrappedHook)
        and not hasattr(kind, "__deepcopy__")
        and (kind.__new__, kind.__reduce__, kind.__reduce_ex__) == _PLAIN_METHODS
    )


def submodules(root: nn.Module, skip: type | tuple[()] = ()) -> list[nn.Module]:
    """`root.modules()`, in another order and with any repeats, less those of a kind to `skip`."""
    modules = [root]
    for module in modules:
        for child in module._modules.values():
            if child is not None and not isinstance(child, skip):
                modules.append(child)
    return modules


def is_at(root: nn.Module, dtype: torch.dtype, device: torch.device | None = None) -> bool:
    """Whether `root.to(device, dtype)` is sure to change nothing."""
    dtypes = (dtype, torch.bool, torch.long)
    for module in submodules(root):
        if type(module)._apply not in _PLAIN_MOVERS or type(module).to is not nn.Module.to:
            return False
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and not (
                tensor.dtype in dtypes and device in (None, tensor.device)
            ):
                return False
    return True


def move(module: nn.Module, like: Tensor) -> None:
    """`module.to(like)`, which is slow even when it has nothing to do."""
    if not is_at(module, like.dtype, like.device):
        module.to(like)
