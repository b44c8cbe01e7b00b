"""Steering a rover among obstacles: 60 dimensions, by TuRBO in batches of 100."""

from functools import partial

import numpy as np
import pandas as pd

from .common import data_folder
from .loops import compare, loop_options
from .turbo import SIDES, Search


def reward(obstacles, generator, x):
    """The path is the least-squares cubic through 30 way points, over their chord length."""
    way_points = (1.2 * x - 0.1 + 1e-4 * generator.standard_normal(len(x))).reshape(-1, 2)
    chords = np.r_[0, np.linalg.norm(np.diff(way_points, axis=0), axis=1).cumsum()]
    cubic = np.polyfit(chords / chords[-1], way_points, 3)
    path = np.vander(np.linspace(0, 1, 1000), 4) @ cubic
    across, along = (np.abs(path[:, i, None] - obstacles[:, i]) < 0.025 for i in (0, 1))
    is_blocked = (across & along).any(1) | ((path < 0) | (path >= 1)).any(1)
    cost, lengths = 0.05 + 20 * is_blocked, np.linalg.norm(np.diff(path, axis=0), axis=1)
    misses = np.abs(path[0] - 0.05).sum() + np.abs(path[-1] - 0.95).sum()
    return 5 - (cost[:-1] + cost[1:]) / 2 @ lengths - 10 * misses


def loop(side, args, clock):
    generator = np.random.default_rng(0)
    if args.quick:
        obstacles, starts, q, budget = generator.random((10, 2)), 10, 2, 12
    else:
        obstacles = pd.read_csv(data_folder(args) / "rover/obstacles.csv").to_numpy()
        starts, q, budget = 200, 100, args.evaluations
    search = Search.of(partial(reward, obstacles, generator), 60, args.device)
    while len(search.x) < budget:
        yield from search.turbo(
            side, search.spread(min(starts, budget - len(search.x))), q, budget, clock
        )


def main():
    args = loop_options(__doc__, seeds=5, evaluations=(2000, "in all"))
    compare("Rover", "reward", {side: partial(loop, side) for side in SIDES}, args)


if __name__ == "__main__":
    main()
