import subprocess
import sys
import unittest

import gpytorch
import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.kernels import LinearKernel, ScaleKernel
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from torch.testing import assert_close

from gpml_ovc import InducingTasks, InducingTaskStrategy, OnlineVariationalGP, TaskKernel, Tasks

from .cases import assert_moments, rand, randn


class TestTaskKernel(BaseKernelTestCase, unittest.TestCase):
    def setUp(self):
        torch.set_default_dtype(torch.float32)

    def create_kernel_no_ard(self, **kwargs):
        return TaskKernel(**kwargs)

    def create_kernel_ard(self, num_dims, **kwargs):
        return TaskKernel(ard_num_dims=num_dims, **kwargs)


def equation_2(a, b, lengthscale):
    return torch.exp(-((a[:, None] - b) / lengthscale).square().mean(-1) / 2)


def test_it_is_equation_2_with_a_batch_and_a_lengthscale_per_input(device):
    kernel = TaskKernel(ard_num_dims=5, batch_shape=torch.Size([2])).to(device)
    kernel.lengthscale = 0.5 + rand(2, 1, 5)
    a, b = 1e6 + randn(4, 5), 1e6 + randn(3, 5)
    expected = torch.stack([equation_2(a, b, scale) for scale in kernel.lengthscale])
    assert_close(kernel(a, b).to_dense(), expected)


@pytest.mark.parametrize("count", [4, 50, 260])  # each has its own route to the distances
@pytest.mark.parametrize("learn_rows", [False, True])
def test_its_first_and_second_derivatives_are_equation_2s(device, learn_rows, count):
    kernel = TaskKernel(batch_shape=torch.Size([2])).to(device)
    kernel.lengthscale = 0.5 + rand(2, 1, 1)
    rows, weights = randn(count, 5).requires_grad_(learn_rows), randn(2, count, count)
    leaves = [kernel.raw_lengthscale, rows][: 1 + learn_rows]

    def derivatives(matrices):
        total = (matrices * weights).sum()
        plain = torch.autograd.grad(total, leaves, retain_graph=True)
        first = torch.autograd.grad(total, leaves, create_graph=True)
        return plain, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    expected = torch.stack([equation_2(rows, rows, scale) for scale in kernel.lengthscale])
    assert_close(derivatives(kernel(rows).to_dense()), derivatives(expected))


def waves(count, low=3, high=12, noise=0.05):
    """Cosines of random amplitude and phase, at ragged inputs in raw units, and the amplitudes."""
    amplitudes, pairs = 1 + 4 * rand(count), []
    for amplitude in amplitudes:
        x = 6 * rand(int(torch.randint(low, high, ())))
        pairs.append((100 * x, 50 + amplitude * torch.cos(x + 3 * rand(1)) + noise * randn(len(x))))
    return Tasks.from_pairs(pairs), amplitudes


def test_ragged_gram_matrices_are_positive_semi_definite():
    agreeing = Tasks.from_pairs([([0.0], [1.0]), ([1.0], [1.0]), ([0.0, 1.0], [1.0, 1.0])])
    for tasks in (agreeing, waves(40, low=1)[0]):
        kernel = TaskKernel.from_tasks(tasks)
        assert torch.linalg.eigvalsh(kernel(kernel.encode(tasks)).to_dense()).min() > -1e-12


def test_an_encoding_depends_on_the_task_alone_and_completes_it():
    tasks, _ = waves(150)
    kernel = TaskKernel.from_tasks(tasks)
    x, y = tasks[3]
    alone = kernel.encode(Tasks.from_pairs([(x.flip(0), y.flip(0))]))
    assert_close(alone[0], kernel.encode(tasks)[3])
    few, many = 6 * rand(4), 6 * rand(60)
    rows = kernel.encode(
        Tasks.from_pairs((100 * x, 50 + 3 * torch.cos(x + 1)) for x in (few, many))
    )
    assert kernel(rows).to_dense()[0, 1] > 0.98


@pytest.mark.filterwarnings("ignore::botorch.exceptions.warnings.InputDataWarning")
def test_it_composes_in_exact_and_online_models():
    tasks, amplitudes = waves(120)
    task_kernel = TaskKernel.from_tasks(tasks[:80])
    rows, test = task_kernel.encode(tasks[:80]), task_kernel.encode(tasks[80:])
    kernel = ScaleKernel(task_kernel) + TaskKernel() * LinearKernel(active_dims=[0])
    stock = SingleTaskGP(rows, amplitudes[:80, None], covar_module=kernel)
    assert_moments(
        OnlineVariationalGP.from_model(stock).posterior(test), stock.posterior(test), 1e-6
    )
    stock = SingleTaskGP(rows, amplitudes[:80, None], covar_module=ScaleKernel(task_kernel))
    online = OnlineVariationalGP.from_model(stock, inducing_points=24).fit()
    fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(stock.likelihood, stock))
    for model in (stock, online):
        assert (model.posterior(test).mean[:, 0] - amplitudes[80:]).abs().mean() < 0.2


class TaskGP(gpytorch.models.ApproximateGP):
    def __init__(self, tasks, count=4, **options):
        super().__init__(
            InducingTaskStrategy(self, InducingTasks.from_tasks(tasks, count), **options)
        )
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(TaskKernel())
        self.to(tasks.x.device)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


@pytest.mark.parametrize("variant", ["full", "lite"])
def test_the_strategy_is_equations_3_and_4(variant):
    tasks, _ = waves(6)
    model = TaskGP(tasks, variant=variant)
    model(tasks.to_tensor())
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    strategy, output = model.variational_strategy, model(tasks.to_tensor())
    inducing, q, level = (
        strategy.inducing_tasks,
        strategy.variational_distribution,
        model.mean_module.constant,
    )
    lengthscale = model.covar_module.base_kernel.lengthscale * inducing.scaling.y_scale

    def kernel(a, b):
        return model.covar_module.outputscale * equation_2(a, b, lengthscale)

    def among(x):
        outputs = inducing(x)[..., 0]
        return kernel(outputs, outputs) + strategy.noise * torch.eye(4).to(x)

    at_pivots = among(inducing.scaling.x_mean + inducing.scaling.x_scale * inducing.pivots)
    for i, (x, y) in enumerate(tasks):
        across = kernel(inducing(x)[..., 0], y.mT)[:, 0]
        w = torch.linalg.solve(among(x) if variant == "full" else at_pivots, across)
        left = (model.covar_module.outputscale - across @ w).clamp_min(0)
        assert_close(output.mean[i], level + w @ (q.mean - level))
        assert_close(output.variance[i], left + w @ q.covariance_matrix @ w, atol=1e-6, rtol=0)
    normal = torch.distributions.MultivariateNormal
    expected = torch.distributions.kl_divergence(
        normal(q.mean, q.covariance_matrix), normal(level.expand(4), at_pivots)
    )
    assert_close(strategy.kl_divergence(), expected)
    assert_close(model(tasks[2:3].to_tensor()).mean, output.mean[2:3])


@pytest.mark.parametrize("variant", ["full", "lite"])
def test_the_strategy_learns_a_label_for_each_data_set(variant):
    tasks, amplitudes = waves(260, low=5)
    labels, rows = (amplitudes > 3).to(amplitudes), tasks.to_tensor()
    model = TaskGP(tasks[:200], 8, variant=variant)
    likelihood = gpytorch.likelihoods.BernoulliLikelihood().to(rows)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, 200)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(120):
        optimiser.zero_grad()
        (-elbo(model(rows[:200]), labels[:200])).backward()
        optimiser.step()
    assert ((model.eval()(rows[200:]).mean > 0) == labels[200:]).double().mean() > {
        "full": 0.85,
        "lite": 0.75,
    }[variant]


def test_the_few_shot_classes_load_without_botorch_or_matplotlib():
    code = (
        "import sys; from gpml_ovc import GPML, InducingTaskStrategy, TaskKernel, Tasks;"
        "exit('botorch' in sys.modules or 'matplotlib' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd="src")
