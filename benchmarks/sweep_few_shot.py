"""Every few-shot call, over sizes that nothing was tuned on, beside its peer and its floor.

A floor is the bare products, factorisations and optimiser step that the job needs. It has no
checks, scaling, padding or hyperparameters, and gets the default network's Fourier features free.
"""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

import gpytorch
import pandas as pd
import torch
from botorch import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from torch import nn
from torch.nn.functional import silu

from gpml_ovc import GPML, InducingTasks, InducingTaskStrategy, TaskKernel, Tasks
from gpml_ovc.gpml.episodes import Episodes
from gpml_ovc.gpml.frames import learn_encoding
from gpml_ovc.gpml.inducing import NUM_PIVOTS
from gpml_ovc.gpml.meta import MetaModel
from gpml_ovc.gpml.network import TaskNetwork, default_network
from gpml_ovc.gpml.novelty import NUM_KERNELS
from gpml_ovc.gpml.scaling import Scaling
from gpml_ovc.gpml.tasks import TaskBatch
from gpml_ovc.gpml.training import make_step

from .common import options, show
from .meta_step import interleaved_ms, maml_with_torch_func


@dataclass(frozen=True)
class Case:
    device: torch.device
    inducing: int = 16
    width: int = 0  # of two hidden layers; 0 for the default network
    d: int = 1
    dtype: torch.dtype = torch.float32
    tasks: int = 32
    shots: int = 10
    queries: int = 24

    def randn(self, *shape):
        return torch.randn(*shape, dtype=self.dtype, device=self.device)

    def data(self, points):
        x = self.randn(self.tasks, points, self.d)
        return x, (x.mean(-1, keepdim=True) + self.randn(self.tasks, 1, 1)).sin()

    def network(self):
        if not (w := self.width):
            return default_network(self.d, 1)
        layers = nn.Linear(self.d, w), nn.SiLU(), nn.Linear(w, w), nn.SiLU(), nn.Linear(w, 1)
        return nn.Sequential(*layers)

    def learner(self, **settings):
        """Untrained, since the weights' values do not change the time."""
        learner = GPML(**{"num_inducing_tasks": self.inducing, **settings})
        model = MetaModel(self.network(), Scaling(self.d, 1), learner.method, None)
        learner.model = model.to(self.device, self.dtype)
        return learner


class Bare:
    """The floors' parts. Each layer's weights are a tensor of their own, so none is copied."""

    def __init__(self, case):
        linears = [m for m in case.network() if isinstance(m, nn.Linear)]
        sizes = [linears[0].in_features, *(m.out_features for m in linears)]
        shapes = [shape for a, b in pairwise(sizes) for shape in ((a, b), (1, b))]
        self.weights = [nn.Parameter(case.randn(case.inducing, *s) / s[0] ** 0.5) for s in shapes]
        self.case, self.x = case, case.randn(case.tasks, case.shots + case.queries, sizes[0])
        self.y = case.randn(case.tasks, case.shots, 1)
        self.num_weights = sum(a * b for a, b in shapes)

    @staticmethod
    def run(weights, x):
        for i, (matrix, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
            features = silu(x) if i else x.expand(len(matrix), -1, -1)
            x = torch.baddbmm(bias, features, matrix)
        return x, features

    @staticmethod
    def kernel(a, b):
        squares = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
        return ((a @ b.mT - squares / 2) / a.shape[-1]).exp()

    @staticmethod
    def factor(matrix):
        noise = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
        return torch.linalg.cholesky_ex(matrix + noise).L

    def interpolation(self):
        case = self.case
        values = self.run(self.weights, self.x[:, : case.shots].flatten(0, 1))[0]
        rows = values.view(case.inducing, case.tasks, -1).transpose(0, 1)
        lower = self.factor(self.kernel(rows, rows))
        return torch.cholesky_solve(self.kernel(rows, self.y.mT), lower)[..., 0]

    def moments(self, rivals=0):
        k, mixture = self.case.shots, self.interpolation()
        weights = [(mixture @ w.flatten(1)).view(-1, *w.shape[1:]) for w in self.weights]
        values, features = (t.double() for t in self.run(weights, self.x))
        x = self.x[..., : self.case.d].double()
        cross = features[:, :k] @ features.mT + self.kernel(x[:, :k], x)
        if rivals:
            self.factor(cross[..., :k].expand(rivals, -1, -1, -1))
        right = torch.cat([self.y - values[:, :k], cross[..., k:]], dim=-1)
        solved = torch.linalg.solve_triangular(self.factor(cross[..., :k]), right, upper=False)
        mean = values[:, k:] + solved[..., 1:].mT @ solved[..., :1]
        return mean, features[:, k:].square().sum(-1) - solved[..., 1:].square().sum(-2)


def _step_on(model, case):
    x, y = case.data(case.shots + case.queries)
    halves = (t.split([case.shots, case.queries], dim=1) for t in (x, y))
    batches = (TaskBatch.of(a.contiguous(), b.contiguous()) for a, b in zip(*halves, strict=True))
    episodes = Episodes(*batches, x.new_ones(case.tasks, dtype=torch.bool))
    step = make_step(model, 1.0)
    return lambda: step(episodes, 1e-6)


def meta_step(case, bare):
    optimiser = torch.optim.Adam(bare.weights, 1e-6, fused=True)

    def floor():
        optimiser.zero_grad()
        sum(moment.sum() for moment in bare.moments()).backward()
        optimiser.step()

    return {"ours": _step_on(case.learner().model, case), "floor": floor}


def maml_step(case, bare):
    """MAML with a fixed step size. The peer does the same through `torch.func`."""
    model = case.learner(num_inducing_tasks=0, residual=False, learn_inner_lr=False).model
    network, data = case.network().to(case.device, case.dtype), case.data(case.shots + case.queries)
    return {"ours": _step_on(model, case), "peer": maml_with_torch_func(network, *data, case.shots)}


def predict(case, bare):
    learner, k, (x, y) = case.learner(), case.shots, case.data(case.shots + case.queries)
    return {
        "ours": lambda: learner.predict(x[:, :k], y[:, :k], x[:, k:]).variance,
        "floor": torch.no_grad()(lambda: bare.moments(NUM_KERNELS)),
    }


def predict_frame(case, bare):
    """The same through data frames, in which the tasks' rows are shuffled together."""
    learner, k, (x, y) = case.learner(), case.shots, case.data(case.shots + case.queries)
    frame = pd.DataFrame(torch.cat([y, x], -1).flatten(0, 1).numpy(force=True)).add_prefix("c")
    frame["task"], position = divmod(frame.index, x.shape[1])
    learner._encoding = learn_encoding(frame, "task", frame.columns[1:-1], ["c0"])
    support, query = (frame[rows].sample(frac=1) for rows in (position < k, position >= k))
    return {**predict(case, bare), "ours": lambda: learner.predict_frame(support, query)}


def adapt(case, bare):
    """A model of one new task, and its posterior. The peer is a fitted `SingleTaskGP`."""
    learner, k, ((x,), (y,)) = case.learner(), case.shots, case.data(case.shots + case.queries)

    def peer():
        gp = SingleTaskGP(x[:k].double(), y[:k].double())
        fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp))
        return gp.posterior(x[k:].double()).variance

    return {
        "ours": lambda: learner.adapt(x[:k], y[:k]).posterior(x[k:]).variance,
        "peer": peer,
        "floor": torch.no_grad()(lambda: bare.moments(NUM_KERNELS)),
    }


def task_kernel(case, bare):
    """A Gram matrix over tasks of d outputs, and its gradient. The peer is `RBFKernel`."""
    rows, upstream = case.randn(case.tasks, case.d), case.randn(case.tasks, case.tasks)

    def through(kernel):
        kernel = kernel.to(rows)
        kernel.lengthscale = 1 if isinstance(kernel, TaskKernel) else case.d**0.5
        return lambda: kernel(rows).to_dense().backward(upstream)

    def floor():
        squares = rows.square().sum(-1, keepdim=True) / 2
        exponent = (rows @ rows.mT).sub_(squares).sub_(squares.mT).div_(case.d)
        return exponent.exp().mul_(exponent).flatten() @ upstream.flatten()

    peer = through(gpytorch.kernels.RBFKernel())
    return {"ours": through(TaskKernel()), "peer": peer, "floor": floor}


class TaskGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing_tasks):
        super().__init__(InducingTaskStrategy(self, inducing_tasks))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(TaskKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def strategy(case, bare):
    """The evidence lower bound and its gradient."""
    tasks = Tasks.from_pairs(zip(*case.data(case.shots), strict=True))
    inducing = InducingTasks(TaskNetwork(case.network()), Scaling.of(tasks), case.inducing, 0.05)
    inducing.to(case.device, case.dtype).set_pivots(tasks)
    rows, labels = tasks.to_tensor(), case.randn(case.tasks)
    model, likelihood = TaskGP(inducing), gpytorch.likelihoods.GaussianLikelihood()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, case.tasks).to(rows)
    parameters, pivots = list(bound.parameters()), case.randn(NUM_PIVOTS, bare.x.shape[-1])

    def floor():
        values = bare.run(bare.weights, pivots)[0][..., 0]
        total = bare.interpolation().sum() + bare.factor(bare.kernel(values, values)).sum()
        return torch.autograd.grad(total, bare.weights)

    return {
        "ours": lambda: torch.autograd.grad(bound(model(rows), labels), parameters),
        "floor": floor,
    }


def plan(device, quick):
    """Each call with its cases, which change one thing at a time."""
    usual, double = Case(device), {"dtype": torch.float64}
    networks = [{}, {"d": 20}, {"d": 200}, double, {"width": 300}, {"width": 1000}]
    sizes = [*networks, {"inducing": 2}, {"inducing": 128}]
    supports = [{"shots": 200}, {"queries": 10_000}]
    grams = [{"tasks": n, "d": d} for n in (128, 2048) for d in (1, 20, 200)]
    changes = {
        meta_step: [*sizes, {"shots": 100}],
        maml_step: networks,
        predict: [*sizes, {"tasks": 1}, {"tasks": 1000}, *({"tasks": 4, **s} for s in supports)],
        predict_frame: [{}, {"d": 20}, {"tasks": 1000}],
        adapt: [{"tasks": 1, **change} for change in sizes + supports],
        task_kernel: [*grams, {**grams[-2], **double}],
        strategy: [*sizes, {"tasks": 1000}],
    }
    return [
        (call, replace(usual, **change), change)
        for call, each in changes.items()
        for change in each[: 1 if quick else None]
    ]


def main():
    args = options(__doc__, only=("", "a regular expression for the calls and cases to run"))
    rows = []
    for call, case, change in plan(args.device, args.quick):
        label = ", ".join(f"{name}={value}" for name, value in change.items()) or "usual"
        if re.search(args.only, f"{call.__name__} {label}"):
            bare = Bare(case)
            ms = interleaved_ms(call(case, bare), args.device, 0 if args.quick else 0.6)
            ratios = {f"over {k}": ms["ours"] / ms.get(k, torch.nan) for k in ("floor", "peer")}
            about = {"call": call.__name__, "case": label, "weights": bare.num_weights}
            rows.append({**about, "ms": ms["ours"], **ratios})
    show("Usual: 32 tasks, 10 shots, 24 queries, 16 inducing tasks, d = 1, float32", rows)


if __name__ == "__main__":
    main()
