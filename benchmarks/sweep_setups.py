"""The models of the sweep: ours, the peers', and the bare tensors of the floors."""

import math
from dataclasses import dataclass
from functools import cached_property

import gpytorch
import torch
from botorch.models import SingleTaskGP
from botorch.models.kernels import CategoricalKernel
from gpytorch import likelihoods
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from torch import nn

from gpml_ovc import (
    BinomialLikelihood,
    LogPoissonLikelihood,
    OnlineVariationalGP,
    PairwiseLikelihood,
)

LIKELIHOODS = {
    "Gaussian": (lambda: None, lambda f: f + 0.1 * torch.randn_like(f)),
    "Bernoulli": (likelihoods.BernoulliLikelihood, lambda f: torch.bernoulli(f.sigmoid())),
    "binomial": (lambda: BinomialLikelihood(9), lambda f: torch.binomial(9 + 0 * f, f.sigmoid())),
    "Poisson": (LogPoissonLikelihood, lambda f: torch.poisson(f.exp())),
    "Student-t": (likelihoods.StudentTLikelihood, lambda f: f + 0.1 * torch.randn_like(f)),
    "beta": (likelihoods.BetaLikelihood, lambda f: (f + 0.3 * torch.randn_like(f)).sigmoid()),
    "pairwise": (PairwiseLikelihood, None),
}


class DeepKernel(gpytorch.kernels.Kernel):
    def __init__(self, width):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(width, 64), nn.Tanh(), nn.Linear(64, 8))
        self.base = RBFKernel()

    def forward(self, a, b, **options):
        return self.base.forward(self.network(a), self.network(b), **options)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, strategy, points, kernel):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(strategy(self, points, distribution))
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel
        self.likelihood = likelihoods.GaussianLikelihood()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


@dataclass(frozen=True)
class Setup:
    """A problem. Its models are built on first use. A `size` of 20 means 20 rows and no more.

    With `automatic`, `size` is the number of rows, and the model chooses its own.
    """

    device: torch.device
    size: int = 256
    d: int = 20
    outputs: int = 1
    likelihood: str = "Gaussian"
    kernel: str = "default"
    dtype: torch.dtype = torch.float64
    automatic: bool = False
    half_life: float | None = None

    def inputs(self, *shape):
        x = torch.rand(*shape, self.d, device=self.device, dtype=self.dtype)
        if self.kernel == "categories":
            x[..., -2:] = (4 * x[..., -2:]).floor()
        return x

    def data(self, count):
        if self.likelihood == "pairwise":
            x = self.inputs(2 * count)
            pairs = torch.arange(2 * count, device=self.device).view(-1, 2)
            return x, pairs.gather(1, x[:, 0][pairs].argsort(1))
        x = self.inputs(count)
        phases = torch.arange(self.outputs, device=self.device)
        f = torch.sin(6 * x.sum(-1, keepdim=True) / math.sqrt(self.d) + phases)
        return x, LIKELIHOODS[self.likelihood][1](f)

    def covar_module(self):
        parts = [kind(ard_num_dims=self.d) for kind in (MaternKernel, RBFKernel)]
        for part in parts:
            part.lengthscale = 0.4 * math.sqrt(self.d)
        kinds = {
            "default": lambda: parts[0],
            "sum": lambda: parts[0] + parts[1],
            "product": lambda: parts[0] * parts[1],
            "categories": lambda: (
                parts[0] * CategoricalKernel(active_dims=[self.d - 2, self.d - 1])
            ),
            "deep": lambda: DeepKernel(self.d),
        }
        return ScaleKernel(kinds[self.kernel]()).to(self.device, self.dtype)

    def options(self):
        return {} if self.kernel == "default" else {"covar_module": self.covar_module()}

    def build(self, x, y):
        budget = None if self.automatic or self.size == 20 else self.size
        likelihood = LIKELIHOODS[self.likelihood][0]()
        return OnlineVariationalGP(
            x,
            y,
            likelihood=likelihood,
            inducing_points=budget,
            half_life=self.half_life,
            **self.options(),
        )

    @cached_property
    def ours(self):
        """In its steady state: its memory is full, and it has answered some queries."""
        if self.size == 20:
            return self.build(*self.data(20))
        gp = self.build(*self.data(2 * self.size)).update(*self.data(max(16 * self.size, 2048)))
        for x in self.inputs(3, self.size):
            gp.posterior(x).variance  # noqa: B018
        return gp

    @cached_property
    def exact(self):
        """The peer has only as many rows as we have inducing points."""
        if self.likelihood != "Gaussian":
            return None
        return SingleTaskGP(*self.data(self.size), **self.options()).eval()

    def variational(self, strategy):
        model = Variational(strategy, self.inputs(self.size), self.covar_module())
        model.to(self.device, self.dtype)(self.inputs(2))  # the first call initialises q(u)
        return model.eval()

    @cached_property
    def bare(self):
        return Bare(self)


class Bare:
    """A sparse GP as unchecked float64 tensors. Only the cost of its operations matters."""

    def __init__(self, setup):
        self.kind, self.outputs, size = setup.kernel, setup.outputs, setup.size
        self.is_gaussian = setup.likelihood == "Gaussian"
        self.network = DeepKernel(setup.d).network.to(setup.device).requires_grad_(False)
        self.points = self.embed(setup.inputs(size))
        self.identity = torch.eye(size, device=setup.device)
        self.covariance = self.kernel(self.points, self.points) + self.identity
        self.lower = torch.linalg.cholesky(self.covariance)
        self.precision, self.weights = torch.cholesky_inverse(self.lower) / 2, self.lower[0].clone()

    def embed(self, x):
        return self.network(x.double()) if self.kind == "deep" else x.double() / x.shape[-1] ** 0.5

    def kernel(self, a, b):
        def squared():
            return (
                (a @ (-2 * b).mT)
                .add_((a * a).sum(-1)[..., None])
                .add_((b * b).sum(-1)[..., None, :])
            )

        if self.kind == "deep":
            return squared().neg_().exp_()
        r = squared().clamp_min_(1e-30).sqrt_()
        matern = (r / 3).add_(1).mul_(r).add_(1).mul_((-r).exp_())
        if self.kind == "default":
            return matern
        if self.kind == "categories":
            differences = sum(a[..., i, None] != b[..., None, :, i] for i in (-2, -1))
            return matern * (-0.5 * differences).exp_()
        rbf = squared().neg_().exp_()
        return matern.add_(rbf) if self.kind == "sum" else matern.mul_(rbf)

    def cross(self, x):
        return self.kernel(self.embed(x), self.points)

    def chunks(self, x):
        return x.split(2**20 if x.is_cuda else max(2**19 // len(self.points), 1024))

    def whiten(self, cross):
        return torch.linalg.solve_triangular(self.lower, cross.mT, upper=False).mT

    def marginals(self, x):
        crosses = map(self.cross, self.chunks(x))
        return [(k @ self.weights, torch.linalg.vecdot(k @ self.precision, k)) for k in crosses]

    def joint(self, x):
        """The mean, k(x, Z) K⁻¹, and the Cholesky factor of the noisy covariance."""
        cross, own = self.cross(x), self.embed(x)
        solved, noise = cross @ self.precision, torch.eye(x.shape[-2], device=x.device)
        covariance = self.kernel(own, own) - solved @ cross.mT + noise
        return cross @ self.weights, solved, torch.linalg.cholesky(covariance)

    def slopes(self, x, others, cross):
        """How far observations at x move the mean at other points, given their k(others, Z)."""
        _, solved, lower = self.joint(x)
        covariance = self.kernel(self.embed(x), self.embed(others)) - solved @ cross.mT
        return torch.linalg.solve_triangular(lower, covariance, upper=False)

    def absorb(self, x):
        """Few rows update a root of q(u). Many are summed, and then it is factored."""
        if len(x) < len(self.points):
            projected = self.whiten(self.cross(x)) @ self.precision
            self.sites(projected[:, : len(x)])
            return torch.addmm(self.precision, self.precision @ projected.mT, projected)
        total = self.identity.clone()
        for features in map(self.whiten, map(self.cross, self.chunks(x))):
            total.addmm_(features.mT, features)
        return torch.linalg.cholesky(total)

    def sites(self, root):
        """Five natural-gradient steps, on rows whose covariance has this `n x r` root."""
        if self.is_gaussian:
            return
        nodes = torch.linspace(-5, 5, 32, device=root.device)[:, None]
        for _ in range(5):
            lower = torch.linalg.cholesky(
                root.mT @ root + torch.eye(root.shape[1], device=root.device)
            )
            spread = torch.linalg.solve_triangular(lower, root.mT, upper=False).norm(dim=0)
            f = (nodes * spread).requires_grad_()
            torch.autograd.grad(torch.special.log_ndtr(f).sum(), f)

    def factor(self):
        lower = torch.linalg.cholesky(self.kernel(self.points, self.points) + self.identity)
        return self.sites(lower)
