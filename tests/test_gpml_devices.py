"""What the few-shot classes need to run well on a GPU, checked without one."""

import gpytorch
import pytest
import torch

from gpml_ovc import GPML, TaskKernel
from gpml_ovc.gpml.episodes import Protocol
from gpml_ovc.gpml.training import calibrate, make_step

from .cases import randn
from .devices import count_operations, count_waits, no_stray_devices
from .test_gpml import Skip, as_tasks, quick
from .test_task_kernel import TaskGP, waves

# With how often a meta-step may wait: for each factorisation's check, and the gradient's norm
METHODS = [
    ({}, 3),
    ({"variant": "lite", "hyperparameters": "layer"}, 3),
    ({"variant": "bayes"}, 2),
    ({"residual": False, "network": Skip()}, 2),
    ({"residual": False, "num_inducing_tasks": 0, "inner_steps": 3}, 1),
]


def episodes(count, shots):
    tasks = as_tasks(*randn(2, count, shots + 6, 1))
    chosen = torch.arange(count, device=tasks.x.device)
    return Protocol((shots, shots), 6, False).split(tasks, chosen, 0.5)


def meta_step(model, count, shots):
    support, query, typical = episodes(count, shots)
    dtype = model.inducing_tasks.pivots.dtype
    batch = *(b._replace(x=b.x.to(dtype), y=b.y.to(dtype)) for b in (support, query)), typical
    step = make_step(model, 1.0)
    assert step(batch, 1e-4)
    return lambda: step(batch, 1e-4)


@pytest.mark.parametrize(("options", "most"), METHODS, ids=lambda value: str(value)[:50])
def test_a_meta_step_waits_a_few_times_and_makes_no_stray_tensor(options, most):
    model = quick(steps=1, **options).model
    for count, shots in ((2, 2), (40, 12)):
        step = meta_step(model, count, shots)
        assert count_waits(step) <= most
    with no_stray_devices():
        step()


def test_a_meta_steps_operations_do_not_grow_with_its_size():
    small, large = (quick(steps=1, num_inducing_tasks=count).model for count in (2, 40))
    few = count_operations(meta_step(small, 4, 5))
    assert count_operations(meta_step(large, 64, 5)) <= 1.05 * few


@pytest.mark.parametrize("options", [{}, {"variant": "bayes"}], ids=str)
def test_episodes_calibration_and_prediction_make_no_stray_tensor(options):
    learner, (x, y) = quick(steps=1, **options), randn(2, 3, 300, 1)
    with no_stray_devices():
        calibrate(learner.model, lambda shots: episodes(8, shots), 1, 1.0)
        for k in (0, 4, 290):
            assert learner.predict(x[:, :k], y[:, :k], x[:, k:]).variance.device == x.device
        learner.nearest_inducing_task(as_tasks(x, y)[1:])


def test_prediction_waits_as_often_for_many_tasks_as_for_one():
    learner, (x, y) = quick(steps=1), randn(2, 30, 9, 1)

    def waits(count):
        return count_waits(
            lambda: learner.predict(x[:count, :4], y[:count, :4], x[:count]).variance
        )

    assert waits(30) == waits(1) <= 8


def test_an_adapted_model_makes_no_stray_tensor():
    x, y = randn(2, 3, 120, 1)
    learner = GPML().fit(as_tasks(x, 1e-3 * y + 10 * randn(3, 1, 1)), steps=1)
    gp = learner.adapt(x[0, :4], y[0, :4])
    with no_stray_devices():
        assert gp.update(x[0, 4:9], y[0, 4:9]).posterior(x[1]).variance.device == x.device


def test_the_kernel_and_the_strategy_make_no_stray_tensor():
    tasks, labels = waves(12)
    kernel, model = TaskKernel.from_tasks(tasks), TaskGP(tasks, 2)
    likelihood = gpytorch.likelihoods.GaussianLikelihood().to(labels)
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(tasks))
    with no_stray_devices():
        kernel(kernel.encode(tasks)).to_dense().sum().backward()
        bound(model(tasks.to_tensor()), labels).backward()
