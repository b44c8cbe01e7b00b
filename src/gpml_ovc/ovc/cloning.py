"""Copying modules several times faster than `copy.deepcopy`, with the same result.

Most of deepcopy's time on a module goes to its dozen empty tables of hooks and to the storage of
tiny tensors. Whatever is not plainly a module, a table or a tensor is still left to deepcopy.
"""

from collections import OrderedDict
from copy import deepcopy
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
_PLAIN_REDUCERS = (object.__reduce__, object.__reduce_ex__)


def clone(value: T) -> T:
    """A deep copy. Parts that the original shares are shared in the copy too."""
    return _clone(value, {})


def _clone(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is dict or kind is OrderedDict:
        table = memo[id(value)] = kind()
        for key, entry in value.items():
            table[key if type(key) in _ATOMS else deepcopy(key, memo)] = _clone(entry, memo)
        return table
    if kind is set and not value:
        return set()
    if kind is Tensor and not (value.requires_grad or vars(value)):
        return memo.setdefault(id(value), value.clone())
    if kind is MethodType:
        return MethodType(value.__func__, _clone(value.__self__, memo))
    if kind is _WrappedHook or (isinstance(value, nn.Module) and _copies_plainly(kind)):
        module = memo[id(value)] = object.__new__(kind)
        state = value.__getstate__()
        memo.setdefault(id(memo), []).append(state)  # as deepcopy does, so that no id is reused
        module.__setstate__({name: _clone(entry, memo) for name, entry in state.items()})
        return module
    return deepcopy(value, memo)


def _copies_plainly(kind: type) -> bool:
    """Whether it leaves copying and pickling to torch or GPyTorch."""
    owners = (nn.Module, gpytorch.kernels.Kernel)
    return (
        not hasattr(kind, "__deepcopy__")
        and (kind.__reduce__, kind.__reduce_ex__) == _PLAIN_REDUCERS
        and any(kind.__getstate__ is owner.__getstate__ for owner in owners)
    )
