"""The few-shot problems. Each sampler returns `count x points x d` inputs and their targets."""

import math
from dataclasses import dataclass

import torch

from gpml_ovc import Tasks

from .common import read_csv


def uniform(low, high, count):
    return low + (high - low) * torch.rand(count, 1, 1)


def cosine(count, points):
    x = 10 * torch.rand(count, points, 1) - 5
    return x, uniform(0.1, 5, count) * torch.cos(x + uniform(0, math.pi, count))


def cosine_and_line(count, points):
    x, y = cosine(count, points)
    line = uniform(-3, 3, count) * x + uniform(-3, 3, count)
    return x, y.where(uniform(0, 1, count) < 0.5, line)


def noisy_sine(count, points):
    x, amplitude = 10 * torch.rand(count, points, 1) - 5, uniform(0.1, 5, count)
    wave = torch.sin(uniform(0.5, 2, count) * x + uniform(0, 2 * math.pi, count))
    return x, amplitude * (wave + 0.01 * torch.randn_like(x))


def six_families(count, points):
    """Yao et al. (2020): four families of curves on the slice y = 1, and two of surfaces."""
    x, y = 5 * torch.rand(2, count, points, 1)

    def within(bound):
        return uniform(-bound, bound, count)

    phase = uniform(0.8, 1.2, count) * x + uniform(0, 2 * math.pi, count)
    families = [
        uniform(0.1, 5, count) * torch.sin(phase),
        within(3) * x + within(3),
        within(0.2) * x**2 + within(2) * x + within(3),
        within(0.1) * x**3 + within(0.2) * x**2 + within(2) * x + within(3),
        within(1) * x**2 + within(1) * y**2,
        torch.sin(-within(0.2) * (x**2 + y**2)) + within(3),
    ]
    kind = torch.randint(6, (count,))
    values = torch.stack(families)[kind, torch.arange(count)]
    inputs = torch.cat([x, y.where(kind[:, None, None] >= 4, 1.0)], dim=-1)
    return inputs, values + 0.3 * torch.randn_like(values)


@dataclass
class Problem:
    """Training tasks, and test tasks whose first `shots` points are the support."""

    tasks: object
    shots: int
    test_x: torch.Tensor
    test_y: torch.Tensor
    table: torch.Tensor | None = None  # for light: the training readings, with NaN where missing
    test_sites: torch.Tensor | None = None


def endless(sampler, shots, args, seed):
    def draw(count, points):
        return tuple(tensor.to(args.device) for tensor in sampler(count, points))

    torch.manual_seed(seed)
    test = draw(20 if args.quick else 1000, shots + 100)
    return Problem(Tasks.from_function(lambda: draw(1024, shots + 24)), shots, *test)


def light(args, blocks, seed):
    """Log light at 35 random motes of a test minute: 10 are the support and 25 are scored."""
    torch.manual_seed(seed)
    if args.quick:
        positions = torch.rand(48, 2)
        readings = (torch.randn(1200, 2) @ positions.mT).sin() + 0.1 * torch.randn(1200, 48)
    else:
        frame = read_csv(args, "intel_lab/light").drop(columns="row")
        motes = [int(name.removeprefix("mote_")) for name in frame]
        places = read_csv(args, "intel_lab/mote_locs").set_index("mote").loc[motes]
        positions, readings = (torch.tensor(f.to_numpy(float)) for f in (places, frame))
        readings = (readings[(~readings.isnan()).sum(1) > 35] + 0.1).log()
    row = torch.arange(len(readings))
    is_test = (row // 360) % 5 == 2 if blocks else torch.randperm(len(row)) < len(row) // 20
    test = readings[is_test][torch.randint(int(is_test.sum()), (20 if args.quick else 1000,))]
    sites = (torch.rand_like(test) + test.isnan()).argsort(1)[:, :35]
    tasks = Tasks.from_pairs((positions, y) for y in readings[~is_test]).to(args.device)
    tensors = positions[sites], test.gather(1, sites).unsqueeze(-1), readings[~is_test], sites
    return Problem(tasks, 10, *(tensor.to(args.device) for tensor in tensors))


PROBLEMS = {
    "cosine": lambda args, seed: endless(cosine, 5, args, seed),
    "cosine+line": lambda args, seed: endless(cosine_and_line, 5, args, seed),
    "noisy-sine": lambda args, seed: endless(noisy_sine, 10, args, seed),
    "six-families": lambda args, seed: endless(six_families, 10, args, seed),
    "light-block": lambda args, seed: light(args, True, seed),
    "light-random": lambda args, seed: light(args, False, seed),
}
