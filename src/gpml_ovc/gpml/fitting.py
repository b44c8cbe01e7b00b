"""From past tasks to a trained model: holding out, scaling, sizing, training and calibrating."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from . import episodes, training
from .episodes import Episodes, Protocol
from .meta import Loss, MetaModel, Method
from .novelty import chance_of_novelty
from .scaling import Scaling, differ_in_units, each_standardised
from .tasks import EndlessTasks, Tasks

FEW_TASKS, LONG_TASK = 32, 100
"""So few tasks of so many rows would be memorised by inducing tasks, level and scale included."""


def fit(
    network: nn.Module | None,
    method: Method,
    loss: Loss | None,
    source: Tasks | EndlessTasks,
    validation: Tasks | float,
    protocol: Protocol,
    schedule: training.Schedule,
) -> tuple[MetaModel, dict[str, Any]]:
    """A trained model, and a report. See `GPML.fit`."""
    given = source if isinstance(source, Tasks) else source.take(1024)
    sample = held = episodes.trainable(given)
    if isinstance(validation, Tasks):
        held = episodes.trainable(validation).to(sample.x.device)
        source = sample if isinstance(source, Tasks) else source
    elif isinstance(source, Tasks):
        source, held = episodes.hold_out(sample, validation)

    is_label = loss is not None and not ((sample.y < 0) | (sample.y > 1)).any()
    scaling = Scaling.of(sample, method.standardize, method.standardize and not is_label)
    own_units = False
    if method.residual and len(given) < FEW_TASKS and sample.sizes.median() >= LONG_TASK:
        method = replace(method, num_inducing_tasks=0)
        # Learn the tasks' shapes alone, and leave a new task's level and scale to be inferred.
        own_units = method.standardize and not method.inner_steps and differ_in_units(sample)
    # Our own network is known to train as well in single precision, which is faster.
    dtype = torch.float32 if network is None else sample.dtype
    model = MetaModel(network, scaling, method, loss, len(sample.x)).to(sample.x.device, dtype)
    model.inducing_tasks.set_pivots(sample)
    model.residual_gp.novelty.fill_(chance_of_novelty(len(sample)))
    model.residual_gp.own_units.fill_(own_units)

    def scaled(batch: Episodes) -> Episodes:
        return Episodes(scaling(batch.support, dtype), scaling(batch.query, dtype), batch.typical)

    watched = held
    if own_units and isinstance(source, Tasks):
        source, watched = each_standardised(source, scaling), each_standardised(held, scaling)
    chosen = torch.arange(max(min(len(held), 1024), 256), device=sample.x.device) % len(held)
    share = episodes.SHARE_WITH_FEWER * method.residual
    batches = map(scaled, protocol.batches(source, schedule.batch_size, share))
    outcome = training.train(model, batches, scaled(protocol.split(watched, chosen)), schedule)

    def with_shots(count: int) -> Episodes:
        return scaled(replace(protocol, shots=(count, count)).split(held, chosen))

    # A few short tasks, on which training was also stopped, look easier than new ones will be.
    margin = 1 + 2 / max(len(held), len(held.x) / LONG_TASK)
    training.calibrate(model, with_shots, protocol.shots[1], margin)
    return model.to(sample.dtype), {
        "tasks": len(sample),
        "tasks_skipped": len(given) - len(sample),
        "tasks_held_out": len(held),
        "inducing_tasks": method.num_inducing_tasks,
        "own_units": own_units,
        **outcome,
    }
