"""Checks of GPU behaviour that need no GPU."""

import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# On CUDA, each of these makes the host wait for the device.
WAITS = {
    aten._local_scalar_dense,
    aten.equal,
    aten.allclose,
    aten._linalg_check_errors,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
    aten.unique_dim,
    aten.linalg_lstsq,
    aten._linalg_eigh,
    aten._linalg_svd,
    aten.cholesky_inverse,
    aten.cholesky_solve,
}
TRANSFERS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.__array__}


def _caller():
    """The innermost line of the package on the stack, and whether it made the call itself."""
    is_direct = True
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = Path(frame.f_code.co_filename)
        if path.parent.name == "gpml_ovc" or path.parent.parent.name == "gpml_ovc":
            return f"{path.name}:{line}", is_direct
        is_direct &= path == Path(__file__) or path.name in ("overrides.py", "_tensor.py")
    return "elsewhere", False


class _Operations(TorchDispatchMode):
    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.see(operation.overloadpacket, args, result)
        return result


class _Transfers(TorchFunctionMode):
    def __init__(self, places):
        super().__init__()
        self.places = places

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in TRANSFERS:
            self.places[_caller()[0]] += 1
        return function(*args, **(kwargs or {}))


def waits_by_line(function):
    """How often each line of the package would make the host wait for a GPU."""
    places = Counter()

    def see(operation, args, result):
        is_masked = operation in (aten.index, aten.index_put, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if operation in WAITS or is_masked:
            places[_caller()[0]] += 1

    with _Transfers(places), _Operations(see):
        function()
    return places


def count_waits(function):
    return waits_by_line(function).total()


def count_operations(function):
    """How many tensor operations it runs, each of which may launch a GPU kernel."""
    seen = []
    with _Operations(lambda *_: seen.append(None)):
        function()
    return len(seen)


def largest_tensor(function):
    """The bytes of the largest storage behind any result of its operations."""
    sizes = []

    def see(operation, args, result):
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        sizes.extend(tensor.untyped_storage().nbytes() for tensor in tensors)

    with _Operations(see):
        function()
    return max(sizes)


@contextmanager
def no_stray_devices():
    """Fail if the package makes a tensor on the default device, rather than on its inputs'.

    Modules are built on the CPU and then moved, so build them before entering.
    """

    class Default(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if function in factories and kwargs.get("device") is None and _caller()[1]:
                given = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
                if not given:
                    strays.append(f"{function.__name__} at {_caller()[0]}")
            return function(*args, **kwargs)

    strays, factories = [], torch.utils._device._device_constructors()
    with Default():
        yield
    assert not strays, f"Tensors made with no device: {sorted(set(strays))}"
