"""What `fit` does with the rows that a model holds, and with those that it no longer does."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..ovc.cloning import clone
from ..ovc.linalg import spread_of
from ..ovc.pivoting import even_sample
from ..ovc.rows import Rows
from ..ovc.stream import elect
from ..ovc.summary import Summary
from . import defaults, fitting
from .module_prior import Modules
from .objectives import log_predictive
from .settings import Settings
from .state import State


def refit(
    state: State,
    modules: Modules,
    settings: Settings,
    max_steps: int,
    report: Callable[[float], None],
) -> tuple[Modules, Tensor | None] | None:
    """Learnt modules and inducing points, or None if the present ones predict better."""
    _move_priors(modules)
    policy, held = settings.policy, state.held_rows()
    is_used = _worth_fitting(held)
    rows = replace(held[is_used], weight=None)
    defaults.calibrate(modules, rows, state.basis.inputs.shape[-1])
    problem = fitting.Problem(modules, rows, settings, state.basis.inputs, report)
    has_archive = state.memory.archive is not None
    if state.stream.blank:
        fitting.fit_exact(problem, max_steps)
        return modules, None
    if policy.move and rows.labels is None and is_sequence(rows):
        fitting.fit_sequence(problem, max_steps)
        return modules, _elected(problem, keep_incumbents=has_archive)
    if not has_archive:
        return modules, fitting.fit_sparse(problem, not settings.pinned, max_steps)

    # New hyperparameters or points cost some of what the archive knows, so they must earn it back
    # on rows that neither they nor the summary have seen.
    is_test = torch.zeros_like(is_used)
    usable = is_used.nonzero().squeeze(-1)
    is_test[usable[even_sample(len(usable), len(usable) // 8, usable.device)]] = True
    problem.rows, rest = replace(held[is_used & ~is_test], weight=None), state.keeping(~is_test)
    if not is_test.any():
        return None
    fitting.fit_sparse(problem, False, max_steps)
    candidates = [
        (
            modules,
            state.basis.inputs if not policy.move else _elected(problem, keep_incumbents=True),
        )
    ]
    if policy.move:
        relocated = replace(problem, modules=clone(modules))
        candidates.append((relocated.modules, fitting.fit_sparse(relocated, True, max_steps)))

    def score(candidate: tuple[Modules, Tensor] | None) -> float:
        prior = state.prior if candidate is None else replace(problem, modules=candidate[0]).prior()
        trial = rest.rebuilt(prior, None if candidate is None else candidate[1])
        return log_predictive(trial, replace(held[is_test], weight=None)).mean().item()

    return max([None, *candidates], key=score)


def _move_priors(modules: Modules) -> None:
    """GPyTorch's `.to` moves the buffers of a prior such as `LogNormalPrior`, but not its base."""
    for prior in modules.modules():
        if hasattr(prior, "base_dist"):
            for name, buffer in list(prior.named_buffers(recurse=False)):
                setattr(prior, name, buffer)  # which passes it on


def _worth_fitting(rows: Rows) -> Tensor:
    """Rows that have not faded away, or else the newest 64."""
    is_used = (
        torch.ones_like(rows.y, dtype=torch.bool) if rows.weight is None else rows.weight > 0.05
    )
    is_used[-64:] = True
    return is_used


def is_sequence(rows: Rows) -> bool:
    """Whether the newest rows trace a path, as on a time axis: each lies next to the one before."""
    x = rows.x[-256:]
    if len(x) < 32:
        return False
    x = (x - x[0]) / spread_of(rows.x)
    distances = torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")
    steps = distances.diagonal(1).clone()
    neighbours = distances.kthvalue(8, dim=-1).values[1:]
    return bool((steps <= neighbours).double().mean() > 0.8)


def _elected(problem: fitting.Problem, keep_incumbents: bool) -> Tensor:
    """Inducing points for the new hyperparameters."""
    incumbents = problem.inducing_points if keep_incumbents else problem.inducing_points[:0]
    summary = Summary.of_nothing(problem.prior(), incumbents)
    policy = replace(problem.settings.policy, by_usage=False, move=not keep_incumbents)
    change = elect(summary, problem.rows, policy)
    return incumbents if change is None else torch.cat([incumbents, change[0]])[change[1]]
