"""Scaling a model's transforms and default modules to its first rows."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..ovc.arrays import ArrayLike, as_noise
from ..ovc.rows import Rows, as_rows, observed, require_unbatched
from . import defaults, observations, outcomes, storage
from .base import StatefulModule
from .module_prior import ModulePrior, Modules, split_outcome_transform
from .state import State

SETTLED_ROWS = 32
"""A model that started empty rescales its defaults to the data until it has this many rows."""


class ScaledModule(StatefulModule):
    """A `StatefulModule` that needs no fit before it predicts sensibly in the user's units."""

    def _start(
        self,
        modules: Modules,
        x: Tensor,
        Y: ArrayLike,
        Yvar: ArrayLike | None,
        row_arguments: dict[str, ArrayLike],
        inducing_points: Tensor,
    ) -> None:
        """Make the first state, from the constructor's rows and a working copy of the modules."""
        prior = ModulePrior(modules, self._like, self._settings)
        self._state = State.empty(prior, inducing_points)
        rows = observations.read(prior, x, Y, Yvar, row_arguments, ("train_Y", "train_Yvar"))
        require_unbatched(rows, type(self).__name__)
        standardize = split_outcome_transform(modules)[1]
        is_preset = standardize is not None and bool(standardize._is_trained)
        transforms = {"input_transform", "outcome_transform"} & modules._modules.keys()
        is_scalable = bool(self._default_modules or transforms) and not is_preset
        provisional = len(observed(rows)) < 2 and is_scalable
        self._settings = replace(self._settings, provisional=provisional)
        if not len(rows):
            self._adopt(modules, self._state.rebuilt)
            return
        noise = None
        if prior.needs_noise and Yvar is None:
            noise = as_noise(self.likelihood.noise_covar.noise, "the likelihood's noise", x)
        self._absorb_first(modules, x, Y, Yvar, row_arguments, True, transformed_noise=noise)
        if prior.needs_noise and Yvar is not None:
            noise = self._state.held_rows().noise / self._state.prior.noise_unit
            self.likelihood.noise_covar.noise = noise.to(self._like)
            self._restore(storage.pack(self._state))

    def _absorb_first(
        self,
        modules: Modules,
        x: Tensor,
        Y: ArrayLike,
        Yvar: ArrayLike | None,
        row_arguments: dict[str, ArrayLike],
        hold_all: bool = False,
        transformed_noise: Tensor | None = None,
    ) -> None:
        """Absorb rows, after scaling a working copy of the modules to all rows so far."""
        settings = self._settings
        old, warps = self._state.settled(settings), split_outcome_transform(modules)[0]
        if warps and not old.tally.seen:
            outcomes.warp(warps, as_rows(x, Y, None, ("Y", "Yvar")), train=True)
        prior = ModulePrior(modules, self._like, settings)
        rows = observations.read(prior, x, Y, Yvar, row_arguments)
        known = old.held_rows() + observed(rows)

        def absorb(prior: ModulePrior) -> State:
            noise = (
                rows.noise if transformed_noise is None else transformed_noise * prior.noise_unit
            )
            return old.rebuilt(prior).update(replace(rows, noise=noise), settings, hold_all)

        self._rescale(modules, known, absorb, least=1 if settings.provisional else 2)
        is_settled = len(known) >= SETTLED_ROWS or self._state.memory.archive is not None
        provisional = settings.provisional and not is_settled
        self._settings = replace(self._settings, provisional=provisional)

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
            self._state = rest.rebuilt(state.prior)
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
