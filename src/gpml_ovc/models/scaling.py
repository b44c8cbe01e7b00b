"""Scaling a model's transforms and default modules to its first rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..ovc.arrays import ArrayLike, as_noise
from ..ovc.rows import Rows, as_rows, observed, require_unbatched
from . import defaults, observations, outcomes
from .base import StatefulModule
from .module_prior import ModulePrior, Modules, Targets, split_outcome_transform
from .state import State

SETTLED_ROWS = 32
"""A model that started empty rescales its defaults to the data until it has this many rows."""


class ScaledModule(StatefulModule):
    """A `StatefulModule` that needs no fit before it predicts sensibly in the user's units."""

    def _start(
        self,
        modules: Modules,
        given: Mapping[str, nn.Module],
        x: Tensor,
        Y: ArrayLike,
        Yvar: ArrayLike | None,
        row_arguments: dict[str, ArrayLike],
        inducing_points: Tensor,
    ) -> None:
        """Make the first state, from a working copy of the modules and the constructor's rows.

        The user holds the `given` modules. With none, nobody can edit one, and all stay frozen.
        """
        self._leave_frozen(modules)
        targets = Targets(modules, self._like, self._settings)
        rows = observations.read(targets, x, Y, Yvar, row_arguments, ("train_Y", "train_Yvar"))
        require_unbatched(rows, type(self).__name__)
        if targets.warps and len(rows):
            rows = self._read(modules, x, Y, Yvar, row_arguments, train=True)
        known, standardize = observed(rows), split_outcome_transform(modules)[1]
        transforms = {"input_transform", "outcome_transform"} & modules._modules.keys()
        if len(known) < 2 and (self._default_modules or transforms):
            is_preset = standardize is not None and bool(standardize._is_trained)
            self._settings = replace(self._settings, provisional=not is_preset)

        def absorb(prior: ModulePrior) -> State:
            state, noise = State.empty(prior, inducing_points), rows.noise
            if not len(rows):
                return state
            if prior.needs_noise and Yvar is None:
                noise = modules.likelihood.noise_covar.noise
                noise = as_noise(noise, "the likelihood's noise", x) * prior.noise_unit
            return state.update(replace(rows, noise=noise), self._settings, hold_all=True)

        self._scale_and_absorb(modules, known, absorb)
        if targets.needs_noise and Yvar is not None and len(rows):
            noise = (self._state.held_rows().noise / self._state.prior.noise_unit).to(self._like)
            modules.likelihood.noise_covar.noise = noise.to(torch.float64, copy=True)
            if "likelihood" in given:
                given["likelihood"].get_submodule("noise_covar").noise = noise
        if given:
            self._thaw(**given)

    def _absorb_first(
        self, x: Tensor, Y: ArrayLike, Yvar: ArrayLike | None, row_arguments: dict[str, ArrayLike]
    ) -> None:
        """Absorb rows, after scaling a working copy of the modules to all rows so far."""
        modules, old = Modules(self._modules), self._state.settled(self._settings)
        rows = self._read(modules, x, Y, Yvar, row_arguments, train=not old.tally.seen)
        known = old.held_rows() + observed(rows)
        self._scale_and_absorb(
            modules, known, lambda prior: old.rebuilt(prior).update(rows, self._settings)
        )

    def _read(
        self,
        modules: Modules,
        x: Tensor,
        Y: ArrayLike,
        Yvar: ArrayLike | None,
        row_arguments: dict[str, ArrayLike],
        train: bool,
    ) -> Rows:
        """Rows as a working copy reads them. With `train`, its warps first learn from them."""
        targets = Targets(modules, self._like, self._settings)
        if targets.warps and train:
            outcomes.warp(targets.warps, as_rows(x, Y, None, ("Y", "Yvar")), train=True)
        return observations.read(targets, x, Y, Yvar, row_arguments)

    def _scale_and_absorb(
        self, modules: Modules, known: Rows, absorb: Callable[[ModulePrior], State]
    ) -> None:
        """`_rescale` to the first rows, and note whether they settle the scales."""
        provisional = self._settings.provisional
        self._rescale(modules, known, absorb, least=1 if provisional else 2)
        if provisional and (len(known) >= SETTLED_ROWS or self._state.memory.archive is not None):
            self._settings = replace(self._settings, provisional=False)

    def _rescale(
        self, modules: Modules, rows: Rows, rebuild: Callable[[ModulePrior], State], least: int = 1
    ) -> None:
        """Scale a working copy of the modules to `rows`, if there are enough, and adopt it."""
        if len(rows) >= least:
            self._calibrate(modules, rows)
        self._adopt(modules, rebuild)
        self._settings = replace(self._settings, scaled_on=len(rows))

    def _calibrate(self, modules: Modules, rows: Rows) -> None:
        defaults.calibrate(modules, rows, self._like.shape[-1], restart=self._default_modules)

    def _drop(self, state: State, dropped: Tensor) -> None:
        """Take out the held rows that a mask flags, and any mark that they left on the scales."""
        rest, count = state.keeping(~dropped, self._settings.half_life), self._settings.scaled_on
        if not (dropped[:count].any() and self._is_scaled_on(state, count)):
            is_recent = len(rest.memory.rows) == len(state.memory.rows)
            is_unmarked = state.prior.observer is None and rest.stream.recent.weight is None
            self._state = (
                rest.reconditioned() if is_recent and is_unmarked else rest.rebuilt(state.prior)
            )
            return
        self._rescale(Modules(self._modules), rest.held_rows(), rest.rebuilt)
        if len(rest.held_rows()) < SETTLED_ROWS <= count:
            self._settings = replace(self._settings, provisional=True)

    def _is_scaled_on(self, state: State, count: int) -> bool:
        """Whether the default modules are still as the first `count` rows left them."""
        if "covar_module" not in self._default_modules or state.memory.archive is not None:
            return False
        modules = Modules(self._modules)
        self._calibrate(modules, state.held_rows()[:count])
        pairs = zip(modules.parameters(), state.prior.modules.parameters(), strict=True)
        return all(torch.allclose(fresh, ours) for fresh, ours in pairs)
