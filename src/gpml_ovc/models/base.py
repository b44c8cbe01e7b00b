"""The module side of a model: keeping its hyperparameters and its state in step."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..ovc.cloning import clone, move
from ..ovc.snapshot import Snapshot, are_equal, detached
from . import storage
from .defaults import default_likelihood
from .module_prior import ModulePrior, Modules, signature
from .settings import Settings
from .state import State

_THAWING = threading.RLock()  # not a model's own lock, for which readers must not wait


def _fixed_parameters(module: nn.Module) -> set[str]:
    return {name for name, parameter in module.named_parameters() if not parameter.requires_grad}


class StatefulModule(nn.Module):
    """A module whose submodules define a prior, and whose `State` was computed under it.

    The state reads a frozen float64 copy of the submodules. Each public call checks that the
    originals still match, and rebuilds the state if they do not.
    """

    _state: State
    _settings: Settings
    _snapshot: Snapshot | None  # None until someone asks for the submodules; see `_thaw`
    _untrainable: set[str]  # until then, the parameters that require no gradient
    _default_modules: tuple[str, ...]  # those that we made, and may scale to the data
    _like: Tensor  # 0 x d; carries the model's width, dtype and device
    _lock: "threading.RLock"
    _columns: tuple[str, ...]  # their names, if the inputs came as a data frame
    _target: str | None = None  # its column's name, if it is one output of a data frame
    _rows_given: int  # to the constructor; 0 once saved data have replaced them

    def _leave_frozen(self, modules: Modules) -> None:
        """Start with no submodules but a working copy, from which `_thaw` can make them."""
        self._snapshot, self.training = None, False
        self._untrainable = _fixed_parameters(modules)
        del vars(self)["_modules"]

    def _current(self) -> State:
        """The state under the hyperparameters as they are now."""
        if self._snapshot is not None and not self._snapshot.matches(self):
            with self._lock:  # another thread may be halfway through a change
                if not self._snapshot.matches(self):
                    self._refresh()
        return self._state

    @contextmanager
    def _changing(self) -> Iterator[State]:
        """One writer at a time, and all or nothing, also under Ctrl-C. Yields the current state."""
        with self._lock:
            state = self._current()
            before = dict(vars(self))
            modules = dict(before.get("_modules", {}))
            try:
                yield state
            except BaseException:
                if (
                    self._state.prior is not state.prior
                    or self._snapshot is None
                    or not self._snapshot.matches(self)
                ):
                    self._modules.update(modules)
                    self._copy_values(state.prior.modules, before["_like"])
                vars(self).update(
                    {k: before[k] for k in ("_state", "_settings", "_like", "_default_modules")}
                )
                self._snapshot = Snapshot(self)
                raise

    @detached
    def _refresh(self) -> None:
        state, prior = self._state, self._freeze()
        old, new = (p.modules for p in (state.prior, prior))
        if prior.needs_noise and state.prior.needs_noise:
            noise = new.likelihood.noise_covar.noise
            if not torch.equal(noise, old.likelihood.noise_covar.noise):
                state = state.with_noise(noise * prior.noise_unit)
        self._state, self._snapshot = state.rebuilt(prior), Snapshot(self)
        # A module that the user has set is no longer ours to rescale.
        self._default_modules = tuple(
            name
            for name in self._default_modules
            if are_equal(*(Snapshot(m.get_submodule(name)).values for m in (old, new)))
        )

    def _freeze(self) -> ModulePrior:
        frozen = Modules(self._modules).requires_grad_(False)
        return ModulePrior(frozen, self._like, self._settings)

    def _adopt(self, modules: Modules, rebuild: Callable[[ModulePrior], State]) -> None:
        """Take the hyperparameters of a working copy, which becomes the frozen one."""
        modules.round_as(self._like)
        state = rebuild(ModulePrior(modules.requires_grad_(False), self._like, self._settings))
        if "_modules" not in vars(self):
            self._state = state
            return
        self._copy_values(modules, self._like)
        self._state, self._snapshot = state, Snapshot(self)

    def _copy_values(self, modules: Modules, like: Tensor) -> None:
        for name, module in modules.named_children():
            ours = self.get_submodule(name)
            (ours if like is self._like else ours.to(like)).load_state_dict(module.state_dict())

    def _branch(self, state: State) -> Self:
        """A new model with this state. Its submodules are copied only if someone asks for them."""
        model = object.__new__(type(self))
        contents = {k: v.copy() if isinstance(v, dict | set) else v for k, v in vars(self).items()}
        contents.pop("_modules", None)
        if self._snapshot is not None:
            contents["_untrainable"] = _fixed_parameters(self)
        vars(model).update(
            contents, _state=state, _snapshot=None, _lock=threading.RLock(), training=False
        )
        return model

    def __getattr__(self, name: str) -> Any:
        is_frozen = "_modules" not in vars(self) and "_state" in vars(self)
        if is_frozen and (name == "_modules" or name in self._state.prior.modules._modules):
            self._thaw()
            return getattr(self, name)
        return super().__getattr__(name)

    @detached
    def _thaw(self, **given: nn.Module) -> None:
        """Give the model submodules of its own with the frozen values: the `given`, or copies."""
        with _THAWING:
            if "_modules" in vars(self):  # another thread was first
                return
            frozen = self._state.prior.modules
            pairs = [(getattr(frozen, name), module) for name, module in given.items()]
            for source, module in pairs:
                module.load_state_dict(source.state_dict())
            modules = clone(frozen, pairs)
            for name, module in modules.named_children():
                if name not in given:
                    move(module, self._like)
            theirs = {id(p) for module in given.values() for p in module.parameters()}
            for name, parameter in modules.named_parameters():
                if id(parameter) not in theirs:
                    parameter.requires_grad_(name not in self._untrainable)
            vars(self)["_modules"] = modules._modules
            self._snapshot = Snapshot(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module) or not name.startswith("_"):
            getattr(self, "_modules", None)  # thaws
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Transforms stay frozen: in training mode they would refit on any input."""
        nn.Module.train(self, mode)
        for name in ("input_transform", "outcome_transform"):
            if name in self._modules:
                self.get_submodule(name).eval()
        return self

    def eval(self) -> Self:
        return self.train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(self._like)
        if like is self._like:  # BoTorch's analytic acquisitions call `.to(X)` on each evaluation
            return self
        with self._changing() as state:
            super()._apply(fn, recurse)
            self._like = like
            self._restore(storage.pack(state))
        return self

    @detached
    def _restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._state = storage.unpack(tensors, self._freeze())
        self._snapshot = Snapshot(self)

    def _packed(self) -> dict[str, Tensor]:
        state, like = self._current(), self._like
        return {
            "version": like.new_tensor(storage.FORMAT_VERSION, dtype=torch.long),
            "like": like.clone(),
            "signature": storage.as_bytes("\n".join(signature(state.prior.modules)), like),
            "columns": storage.as_bytes(json.dumps([self._target, *self._columns]), like),
            "settings": like.new_tensor(self._settings.numbers(), dtype=torch.float64),
            **{name: tensor.detach().clone() for name, tensor in storage.pack(state).items()},
        }

    def _unpack(self, tensors: Mapping[str, Tensor]) -> None:
        self._settings = self._settings.with_numbers(tensors["settings"].tolist())
        self._target, *columns = json.loads(storage.as_text(tensors["columns"]))
        self._columns = tuple(columns)
        self._restore({name: tensor.clone() for name, tensor in tensors.items()})

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({f"{prefix}ovc.{k}": v for k, v in self._packed().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # The state is unpacked by `_after_load`, once the submodules have their values.
        stem = f"{prefix}ovc."
        saved = {k[len(stem) :]: state_dict.pop(k) for k in list(state_dict) if k.startswith(stem)}
        self._modules  # noqa: B018  (thaws)
        if saved:
            theirs = storage.check(saved, self._like.shape[-1])
            if "likelihood" in self._default_modules:  # whether noise is known came with the data
                is_known = "likelihood FixedNoiseGaussianLikelihood" in theirs
                if is_known != self._state.prior.needs_noise:
                    self.likelihood = default_likelihood(self._like[:, 0] if is_known else None).to(
                        self._like
                    )
            storage.check_signature(theirs, signature(self))
            if self._was_rebuilt_on_more_than(saved):
                saved = {}
            else:
                self.to(saved["like"].dtype)
        self._loading = saved
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _was_rebuilt_on_more_than(self, saved: Mapping[str, Tensor]) -> bool:
        """Whether the constructor got the saved model's rows and more, and none came since."""
        state = self._state
        is_as_built = state.tally.seen == self._rows_given and not state.conditioned
        return is_as_built and storage.is_extended_by(saved, state.held_rows().x)

    @staticmethod
    def _after_load(module: "StatefulModule", _: object) -> None:
        if saved := vars(module).pop("_loading"):
            module._unpack(saved)
            module._rows_given = 0

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False, **_: Any
    ) -> Any:
        """Replace the hyperparameters, settings and data by saved ones, all or nothing.

        A dictionary without the `ovc.` entries sets the hyperparameters alone. So does any that is
        loaded into a model just built on the saved rows and more, as in a BoTorch warm start.
        """
        self._modules  # noqa: B018  (thaws, so that a failure can put the same modules back)
        with self._changing():
            return nn.Module.load_state_dict(self, state_dict, strict, assign)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The hyperparameters, settings and data, including the raw rows held."""
        with self._lock:
            return super().state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        contents = {**vars(self), "_packed_state": self._packed(), "_modules": self._modules}
        unsaved = ("_state", "_snapshot", "_untrainable", "_lock")
        return {name: value for name, value in contents.items() if name not in unsaved}

    def __setstate__(self, contents: dict[str, Any]) -> None:
        packed = contents.pop("_packed_state")
        super().__setstate__({**contents, "_lock": threading.RLock()})
        storage.check(packed, self._like.shape[-1])
        self._unpack(packed)
