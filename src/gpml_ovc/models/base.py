"""The module side of a model: keeping its hyperparameters and its state in step."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..ovc.snapshot import Snapshot, detached
from ..ovc.stream import Policy
from . import storage
from .module_prior import ModulePrior, Modules
from .state import State

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Settings:
    """What a model needs to go on, besides its modules and its state.

    Attributes:
        policy: How inducing points are chosen.
        memory_size: The most raw rows kept for refits.
        pinned: Whether the user's inducing points must stay, even in `fit`.
        provisional: Whether a model that started empty is still finding the scale of its data.
    """

    policy: Policy
    memory_size: int
    pinned: bool
    provisional: bool

    def numbers(self) -> list[float]:
        policy = self.policy
        stream = [policy.budget, policy.move, policy.margin, policy.num_recent, policy.by_usage]
        return [*stream, self.memory_size, self.pinned, self.provisional]

    def with_numbers(self, numbers: list[float]) -> "Settings":
        budget, move, margin, num_recent, by_usage, memory_size, pinned, provisional = numbers
        policy = Policy(
            int(budget), bool(move), margin, int(num_recent), self.policy.weights, bool(by_usage)
        )
        return Settings(policy, int(memory_size), bool(pinned), bool(provisional))


class StatefulModule(nn.Module):
    """A module whose submodules define a prior, and whose `State` was computed under it.

    The state reads a frozen float64 copy of the submodules. Each public call checks that the
    originals still match, and rebuilds the state if they do not.
    """

    _state: State
    _settings: Settings
    _snapshot: Snapshot | None  # None while a conditioned model has no submodules of its own
    _default_modules: tuple[str, ...]  # those that we made, and may scale to the data
    _like: Tensor  # empty; carries the model's dtype and device

    def _current(self) -> State:
        """The state under the hyperparameters as they are now."""
        if self._snapshot is not None and not self._snapshot.matches(self):
            self._refresh()
        return self._state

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
            if Snapshot(old.get_submodule(name)).values.equal(Snapshot(new.get_submodule(name)).values)
        )

    def _freeze(self, modules: nn.Module | None = None, nugget: float | None = None) -> ModulePrior:
        frozen = Modules((self if modules is None else modules)._modules).requires_grad_(False)
        nugget = self._state.prior.unscaled_nugget if nugget is None else nugget
        return ModulePrior(frozen, self._like, nugget)

    def _adopt(self, modules: Modules, rebuild: Callable[[ModulePrior], State]) -> None:
        """Take the hyperparameters of a working copy, and the state that goes with them."""
        state = rebuild(self._freeze(modules.to(self._like)))
        for name, module in modules.named_children():
            self.get_submodule(name).load_state_dict(module.state_dict())
        self._state, self._snapshot = state, Snapshot(self)

    def _branch(self, state: State) -> Self:
        """A new model with this state. Its submodules are copied only if someone asks for them."""
        model = object.__new__(type(self))
        contents = {k: v.copy() if isinstance(v, dict | set) else v for k, v in vars(self).items()}
        contents.pop("_modules", None)
        if self._snapshot is not None:
            contents["_trainable"] = [p.requires_grad for p in self.parameters()]
        vars(model).update(contents, _state=state, _snapshot=None, training=False)
        return model

    def __getattr__(self, name: str) -> Any:
        contents = vars(self)
        if "_modules" not in contents and "_state" in contents:
            frozen = self._state.prior.modules
            if name == "_modules" or name in frozen._modules:
                self._thaw(frozen)
                return getattr(self, name)
        return super().__getattr__(name)

    @detached
    def _thaw(self, frozen: Modules) -> None:
        modules = deepcopy(frozen).to(self._like)
        for parameter, trainable in zip(
            modules.parameters(), vars(self).pop("_trainable"), strict=True
        ):
            parameter.requires_grad_(trainable)
        vars(self)["_modules"] = modules._modules
        self._snapshot = Snapshot(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._modules  # noqa: B018  (thaws)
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
        tensors = storage.pack(self._current())
        super()._apply(fn, recurse)
        self._like = like
        self._restore(tensors, self._state.prior.unscaled_nugget)
        return self

    @detached
    def _restore(self, tensors: Mapping[str, Tensor], nugget: float) -> None:
        self._state = storage.unpack(tensors, self._freeze(nugget=nugget))
        self._snapshot = Snapshot(self)

    def _packed(self) -> dict[str, Tensor]:
        state = self._current()
        numbers = [state.prior.unscaled_nugget, *self._settings.numbers()]
        return {
            "version": self._like.new_tensor(FORMAT_VERSION, dtype=torch.long),
            "settings": self._like.new_tensor(numbers, dtype=torch.float64),
            **{name: tensor.detach().clone() for name, tensor in storage.pack(state).items()},
        }

    def _unpack(self, tensors: Mapping[str, Tensor]) -> None:
        nugget, *numbers = tensors["settings"].tolist()
        self._restore({name: tensor.clone() for name, tensor in tensors.items()}, nugget)
        self._settings = self._settings.with_numbers(numbers)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({f"{prefix}ovc.{k}": v for k, v in self._packed().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # The state is unpacked by `_after_load`, once the submodules have their values.
        stem = f"{prefix}ovc."
        saved = {k[len(stem) :]: state_dict.pop(k) for k in list(state_dict) if k.startswith(stem)}
        if saved:
            self._check_saved(saved)
        self._modules  # noqa: B018  (thaws)
        self._loading = saved
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _check_saved(self, saved: Mapping[str, Tensor]) -> None:
        version, width = int(saved["version"]), saved["inducing_points"].shape[-1]
        if version > FORMAT_VERSION:
            raise ValueError(
                f"Expected saved state of format {FORMAT_VERSION} or older, but got format "
                f"{version}. Upgrade gpml_ovc."
            )
        if width != (expected := self._state.basis.inputs.shape[-1]):
            raise ValueError(
                f"Expected the state of a model with {expected} input columns, but got one with "
                f"{width}. Build the model on data of that width; it may have no rows."
            )

    @staticmethod
    def _after_load(module: "StatefulModule", _: object) -> None:
        if saved := vars(module).pop("_loading"):
            module._unpack(saved)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False, **_: Any
    ) -> Any:
        """Replace the hyperparameters and the data by saved ones, or raise and change nothing.

        A dictionary without the `ovc.` entries sets the hyperparameters alone.
        """
        backup, state, settings = deepcopy(self.state_dict()), self._state, self._settings
        try:
            return nn.Module.load_state_dict(self, state_dict, strict, assign)
        except BaseException:
            nn.Module.load_state_dict(self, backup)
            self._state, self._settings = state, settings
            raise

    def __getstate__(self) -> dict[str, Any]:
        packed = self._packed()
        contents = {**vars(self), "_modules": self._modules, "_packed_state": packed}
        return {k: v for k, v in contents.items() if k not in ("_state", "_snapshot", "_trainable")}

    def __setstate__(self, contents: dict[str, Any]) -> None:
        packed = contents.pop("_packed_state")
        super().__setstate__(contents)
        self._unpack(packed)
