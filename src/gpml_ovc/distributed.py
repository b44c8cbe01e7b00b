"""Absorbing one table in shards, one per process, over `torch.distributed`.

    gp = ...                       # on the source rank: fitted on a sample; elsewhere: empty
    broadcast(gp)                  # all ranks now share its prior and points, and hold no data
    gp.update(shard_X, shard_Y)
    all_reduce(gp)                 # all ranks now hold the posterior given every shard

No rank sends more than a few M x M matrices and its share of the memory, however long its shard.
"""

import math
from dataclasses import replace
from weakref import WeakSet

import torch
import torch.distributed as dist

from .models.memory import Archive, Memory
from .models.online_gp import OnlineVariationalGP
from .models.state import State, Tally
from .ovc.algebra import Sums
from .ovc.rows import Rows
from .ovc.snapshot import Snapshot, detached
from .ovc.stream import Stream

_REDUCED: WeakSet[OnlineVariationalGP] = WeakSet()


@detached
def broadcast(
    gp: OnlineVariationalGP, src: int = 0, group: dist.ProcessGroup | None = None
) -> OnlineVariationalGP:
    """Give every rank the source's hyperparameters and inducing points, pinned, and no data.

    The source's rows are dropped as well, so that none is counted twice: put them in a shard.
    """
    saved = [
        {name: tensor.cpu() for name, tensor in gp.state_dict().items()}
        if dist.get_rank() == src
        else None
    ]
    dist.broadcast_object_list(saved, src, group)
    assert saved[0] is not None
    with gp._changing():
        gp.load_state_dict(saved[0])
        points = gp._raw_inducing_points()
        if not len(points):
            raise ValueError(
                "Expected the source's model to be fitted on a sample, but it is empty."
            )
        policy = replace(gp._settings.policy, budget=len(points), move=False, tolerance=None)
        gp._settings = replace(
            gp._settings, policy=policy, pinned=True, provisional=False, half_life=math.inf
        )
        gp._state = State.empty(gp._state.prior, points)
    _REDUCED.discard(gp)
    return gp


@detached
def all_reduce(
    gp: OnlineVariationalGP, group: dist.ProcessGroup | None = None
) -> OnlineVariationalGP:
    """Sum c and C over the ranks, and pool an even share of each rank's raw rows."""
    if gp in _REDUCED:
        raise RuntimeError(
            "Expected a broadcast since the last all_reduce: every rank already holds all shards, "
            "which would be counted again. Keep a copy, broadcast, and merge the next result in."
        )
    with gp._changing():
        state, world = gp._state.settled(gp._settings), dist.get_world_size(group)
        basis = state.basis
        memory = state.memory.add(state.stream.recent).trimmed(
            gp._settings.capacity(len(basis)) // world, basis
        )
        parts = *Snapshot(state.prior.modules).values, basis.inputs
        fingerprint = torch.cat([part.flatten().to(basis.inputs) for part in parts])
        shares: list = [None] * world
        dist.all_gather_object(
            shares, (fingerprint.cpu(), memory.rows.map(torch.Tensor.cpu), state.tally), group
        )
        for rank, (other, _, _) in enumerate(shares):
            if not torch.equal(other, shares[0][0]):
                raise ValueError(
                    f"Expected every rank to have the hyperparameters and inducing points of rank "
                    f"0, but rank {rank} differs. Call broadcast first, and do not fit in between."
                )

        archive = Archive.empty(basis) if memory.archive is None else memory.archive.moved(basis)
        c, C, level, precision = (
            t.clone() for t in (*archive.sums, archive.level, archive.precision)
        )
        for tensor in (c, C, level, precision):
            dist.all_reduce(tensor, group=group)
        memory = Memory.empty(basis.inputs)
        if precision.any():
            memory = replace(memory, archive=Archive(basis, Sums(c, C), level, precision))
        for _, rows, _ in shares:
            memory = memory.add(rows.map(lambda tensor: tensor.to(basis.inputs.device)))
        stream = Stream.of(memory.summary(basis), Rows.empty(basis.inputs), blank=False)
        gp._state = State.of(
            state.prior, stream, memory, sum((share[2] for share in shares), Tally())
        )
    _REDUCED.add(gp)
    return gp
