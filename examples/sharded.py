"""Absorb one table in shards, one per process: torchrun --nproc-per-node 2 examples/sharded.py"""

import sys

import torch
import torch.distributed as dist

from gpml_ovc import OnlineVariationalGP
from gpml_ovc.distributed import all_reduce, broadcast


def shard(rank, rows=20_000):
    """Stands in for reading this rank's part of the table."""
    generator = torch.Generator().manual_seed(rank)
    X = torch.rand(rows, 3, dtype=torch.float64, generator=generator)
    return X, (4 * X).sin().sum(-1) + 0.1 * torch.randn(rows, dtype=X.dtype, generator=generator)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    X, Y = shard(dist.get_rank())
    if dist.get_rank() == 0:
        gp = OnlineVariationalGP(X[:1000], Y[:1000], inducing_points=64).fit()
    else:
        gp = OnlineVariationalGP(X[:0], Y[:0])

    broadcast(gp)
    gp.update(X, Y)
    all_reduce(gp)

    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"Every rank now knows {gp.summary()['rows_seen']:,} rows.")
        if len(sys.argv) > 1:
            torch.save(gp.state_dict(), sys.argv[1])
    dist.destroy_process_group()
