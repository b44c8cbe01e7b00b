"""Joining two models' data. c and C are sums, so under one prior they simply add."""

from dataclasses import replace

import torch

from ..ovc.pivoting import Pivoting
from ..ovc.stream import Stream
from ..ovc.summary import Summary
from .module_prior import ModulePrior, signature
from .settings import Settings
from .state import State


def difference(ours: ModulePrior, theirs: ModulePrior, only: tuple[str, ...] = ("",)) -> str | None:
    """The name of the first module or hyperparameter in which two priors differ, if any."""
    signatures = [
        {line for line in signature(p.modules) if line.startswith(only)} for p in (ours, theirs)
    ]
    if signatures[0] != signatures[1]:
        return min(signatures[0] ^ signatures[1]).partition(" ")[0]
    other = theirs.modules.state_dict()
    for name, value in ours.modules.state_dict().items():
        matters = (
            name.startswith(only) and "_prior." not in name and not name.endswith("_is_trained")
        )
        if matters and not (
            value.shape == other[name].shape and torch.equal(value, other[name].to(value))
        ):
            return name.replace("raw_", "")
    return None


def require_compatible(ours: State, theirs: State) -> None:
    """Refuse data that would mean something else under our prior."""
    prior, rows = ours.prior, theirs.held_rows()
    if theirs.basis.inputs.shape[-1] != ours.basis.inputs.shape[-1]:
        raise ValueError(
            f"Expected a model with {ours.basis.inputs.shape[-1]} input columns, but the other has "
            f"{theirs.basis.inputs.shape[-1]}."
        )
    archive = theirs.memory.archive
    # Raw rows suit any kernel. They need only the same meaning: the same likelihood and warps.
    if archive is not None:
        name = difference(prior, theirs.prior)
    elif [type(m) for m in (prior.modules.likelihood, *prior.warps)] != [
        type(m) for m in (theirs.prior.modules.likelihood, *theirs.prior.warps)
    ]:
        name = "likelihood or outcome_transform"
    else:
        name = (
            difference(prior, theirs.prior, ("outcome_transform",))
            if any(w.state_dict() for w in prior.warps)
            else None
        )
    if name is not None:
        raise ValueError(
            f"Expected a model with the same hyperparameters and scales, but its {name} differs. "
            f"Its summary is valid only under its own, and it holds {len(rows)} of its "
            f"{theirs.tally.seen} rows. Start all shards from copies of one fitted model, and do "
            f"not refit them."
        )


def merged(ours: State, theirs: State, settings: Settings) -> State:
    """Our state with the rows of a compatible one added, as the newer ones."""
    state, prior, rows, archive = ours, ours.prior, theirs.held_rows(), theirs.memory.archive
    if archive is not None:
        inputs = ours.basis.inputs
        if not settings.pinned and not torch.equal(inputs, theirs.basis.inputs):
            inputs = torch.cat([inputs, theirs.basis.inputs])
            covariance = prior.inducing_covariance(prior.embed(inputs).features)
            size = len(torch.unique(inputs, dim=0)) if settings.policy.tolerance else len(inputs)
            inputs = inputs[Pivoting(covariance).order[: min(size, settings.policy.budget)]]
        basis = Summary.of_nothing(prior, inputs).basis
        archive = replace(archive, basis=replace(archive.basis, prior=prior)).moved(basis)
        if ours.memory.archive is not None:
            archive = archive + ours.memory.archive.moved(basis)
        memory = replace(ours.memory, archive=archive)
        state = State.of(
            prior, Stream.of(memory.summary(basis), ours.stream.recent, False), memory, ours.tally
        )
    # Their rows keep the weights that they have, and ours do not age.
    state = state.update(rows, replace(settings, half_life=float("inf")))
    return replace(state, tally=ours.tally + theirs.tally)
