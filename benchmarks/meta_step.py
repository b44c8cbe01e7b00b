"""One second-order meta-step on 32 five-shot tasks, with a 40-40 ReLU network in float32."""

import statistics

import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import mse_loss

from gpml_ovc import GPML, Tasks
from gpml_ovc.gpml.episodes import Episodes
from gpml_ovc.gpml.tasks import TaskBatch
from gpml_ovc.gpml.training import make_step

from .common import Clock, options, show, timed
from .task_families import cosine

TASKS, SHOTS, RATE = 32, 5, 0.01


def network(device):
    layers = nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1)
    return nn.Sequential(*layers).to(device, torch.float32)


def maml_with_higher(x, y):
    import higher

    model = network(x.device)
    inner, outer = torch.optim.SGD(model.parameters(), RATE), torch.optim.Adam(model.parameters())

    def step():
        outer.zero_grad()
        for inputs, targets in zip(x, y, strict=True):
            with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (copy, descent):
                descent.step(mse_loss(copy(inputs[:SHOTS]), targets[:SHOTS]))
                (mse_loss(copy(inputs[SHOTS:]), targets[SHOTS:]) / TASKS).backward()
        outer.step()

    return step


def maml_with_torch_func(model, x, y, shots):
    weights, outer = dict(model.named_parameters()), torch.optim.Adam(model.parameters())

    def loss(weights, inputs, targets):
        return mse_loss(functional_call(model, weights, inputs), targets)

    def query_loss(inputs, targets):
        slopes = grad(loss)(weights, inputs[:shots], targets[:shots])
        adapted = {name: weights[name] - RATE * slopes[name] for name in weights}
        return loss(adapted, inputs[shots:], targets[shots:])

    def step():
        outer.zero_grad()
        vmap(query_loss)(x, y).mean().backward()
        outer.step()

    return step


def gpml(x, y, compiled=False, **settings):
    tasks = Tasks.from_pairs(zip(x, y, strict=True))
    model = GPML(network(x.device), **settings).fit(tasks, SHOTS, steps=1).model
    if compiled:
        model.training_loss = torch.compile(model.training_loss)
    support, query = (
        TaskBatch.of(*pair) for pair in zip(x.chunk(2, 1), y.chunk(2, 1), strict=True)
    )
    episodes, step = (
        Episodes(support, query, x.new_ones(TASKS, dtype=torch.bool)),
        make_step(model, 1.0),
    )
    return lambda: step(episodes, 1e-3)


def interleaved_ms(functions, device, budget):
    """Median times of functions that take turns. A turn is long enough for caches to warm up."""
    times, clock = {name: [] for name in functions}, Clock(device)
    while min(map(len, times.values())) < 4 or clock.seconds < budget:
        for name, function in functions.items():
            end = clock.seconds + min(budget, 0.03)
            while True:
                start = clock.seconds
                with clock:
                    function()
                if clock.seconds >= end:
                    break
            times[name].append(clock.seconds - start)
    return {name: 1e3 * statistics.median(each[1:]) for name, each in times.items()}


def main():
    args = options(__doc__, compile=(0, "1 to time the default under torch.compile too"))
    x, y = (tensor.to(args.device, torch.float32) for tensor in cosine(TASKS, 2 * SHOTS))
    steps = {
        "MAML, torch.func": maml_with_torch_func(network(x.device), x, y, SHOTS),
        "MAML, ours": gpml(x, y, num_inducing_tasks=0, residual=False),
        "GPML, 8 inducing tasks": gpml(x, y, num_inducing_tasks=8, residual=False),
        "GPML, 16": gpml(x, y, residual=False),
        "GPML, 16, residual GP": gpml(x, y),
    }
    try:
        steps["MAML, higher"] = maml_with_higher(x, y)
    except ImportError:
        print("higher is not installed, so its row is missing.")
    if args.compile:
        steps["GPML, 16, residual GP, compiled"] = step = gpml(x, y, compiled=True)
        seconds, _ = timed(step)
        print(f"Compiling took {seconds:.0f} s.")
    ms = interleaved_ms(steps, args.device, 0 if args.quick else 10)
    slow, fast = ms.get("MAML, higher", float("nan")), ms["MAML, torch.func"]
    rows = [
        {"method": name, "ms": time, "higher / this": slow / time, "this / torch.func": time / fast}
        for name, time in ms.items()
    ]
    show("One meta-step", rows)


if __name__ == "__main__":
    main()
