"""Linear policies for the MuJoCo swimmer and hopper, by TuRBO alone and under LaMCTS's tree."""

from functools import partial

import gymnasium
import numpy as np
import torch

from .loops import compare, loop_options
from .turbo import SIDES, Search

Q = 5
# The environment, starting points, the tree's leaf size and its weight on exploration
PROBLEMS = {"swimmer": ("Swimmer-v5", 40, 10, 20), "hopper": ("Hopper-v5", 150, 100, 10)}
# Those of the hopper's observations, as LaMCTS has them
MEANS = [
    1.416,
    -0.0548,
    -0.2552,
    -0.254,
    0.2753,
    2.6089,
    -0.0085,
    0.0068,
    -0.0712,
    -0.0504,
    -0.4557,
]
SCALES = [0.1981, 0.0782, 0.1712, 0.32, 0.624, 0.8281, 1.5192, 1.1738, 1.8776, 3.6348, 5.7165]


def episode_return(environment, centre, scale, x):
    policy = (2 * x - 1).reshape(environment.action_space.shape[0], -1)
    (observation, _), total, is_over = environment.reset(), 0.0, False
    while not is_over:
        observation, gain, *ends, _ = environment.step(policy @ ((observation - centre) / scale))
        total, is_over = total + gain, any(ends)
    return total


def loop(problem, side, has_tree, args, clock):
    name, starts, leaf_size, exploration = PROBLEMS[problem]
    starts, local, budget = (12, 5, 22) if args.quick else (starts, 30, args.evaluations)
    environment = gymnasium.make(name, max_episode_steps=5 if args.quick else 1000)
    environment.reset(seed=torch.initial_seed())
    units = (np.array(MEANS), np.array(SCALES)) if problem == "hopper" else (0.0, 1.0)
    width = environment.action_space.shape[0] * environment.observation_space.shape[0]
    search = Search.of(partial(episode_return, environment, *units), width, args.device)
    turbo = partial(search.turbo, side, q=Q, clock=clock, successes_to_grow=3)
    if has_tree:
        search.evaluate(search.spread(starts))
    while (left := budget - len(search.x)) > 0:
        if has_tree:
            first = search.in_best_leaf(min(local, left), leaf_size, exploration)
            yield from turbo(first, budget=min(budget, len(search.x) + args.per_leaf))
        else:
            yield from turbo(search.spread(min(starts, left)), budget=budget)


def main():
    args = loop_options(
        __doc__,
        seeds=4,
        problems=(tuple(PROBLEMS), "which to run"),
        evaluations=(300, "in all"),
        per_leaf=(90, "the most evaluations before the tree is rebuilt"),
    )
    for problem in args.problems:
        for has_tree in (False, True):
            sides = ("ours", "exact") if has_tree else SIDES
            methods = {side: partial(loop, problem, side, has_tree) for side in sides}
            title = f"{problem.title()}, {'LaMCTS' if has_tree else 'TuRBO'}"
            compare(title, "return", methods, args)


if __name__ == "__main__":
    main()
