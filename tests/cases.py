"""Seeded data and small models that many tests share."""

import gpytorch
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

from gpml_ovc import OnlineVariationalGP, OVCVariationalStrategy

DEVICE = torch.device("cpu")  # set by conftest.py
NOISE = 0.04


def rand(*shape):
    return torch.rand(*shape, device="cpu").to(DEVICE)


def randn(*shape):
    return torch.randn(*shape, device="cpu").to(DEVICE)


def signal(x):
    return torch.sin(6 * x[..., 0]) + x[..., 1:].square().sum(-1)


def data(n, d=2, noise=NOISE):
    x = rand(n, d)
    return x, signal(x) + noise**0.5 * randn(n)


def modules(d=2, noise=NOISE, lengthscale=0.3):
    kernel = ScaleKernel(MaternKernel(ard_num_dims=d))
    kernel.base_kernel.lengthscale = lengthscale * (1 + torch.arange(d) / 4)
    kernel.outputscale = 1.3
    mean = gpytorch.means.ConstantMean()
    mean.constant = 0.4
    likelihood = gpytorch.likelihoods.GaussianLikelihood(
        noise_constraint=gpytorch.constraints.GreaterThan(noise / 100)
    )
    likelihood.noise = noise
    parts = {"covar_module": kernel, "mean_module": mean, "likelihood": likelihood}
    return {name: module.to(DEVICE) for name, module in parts.items()}


def online_gp(x, y, noise=NOISE, **options):
    """A model with known hyperparameters and no transforms."""
    parts = modules(x.shape[-1], noise)
    return OnlineVariationalGP(x, y, **{**parts, "outcome_transform": None, **options})


def moments(result):
    """The mean and covariance of a posterior or a distribution."""
    normal = getattr(result, "distribution", result)
    return normal.mean, normal.covariance_matrix


def assert_moments(actual, expected, tolerance=1e-7):
    actual, expected = (x if isinstance(x, tuple) else moments(x) for x in (actual, expected))
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b.expand_as(a), atol=tolerance, rtol=0)


class UserGP(gpytorch.models.ApproximateGP):
    """A model as GPyTorch's tutorials write it."""

    def __init__(self, z, distribution=None, strategy=OVCVariationalStrategy, **options):
        q = distribution and distribution(z.shape[-2])
        super().__init__(strategy(self, z, q, **options))
        for name, module in modules(z.shape[-1]).items():
            setattr(self, name, module)
        self.to(z)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def train(model, x, y, steps=30, lr=0.05):
    """Adam on the ELBO. Returns the last value, and leaves the model in eval mode."""
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model.train(), len(y))
    optimiser = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(steps):
        optimiser.zero_grad()
        value = elbo(model(x), y)
        (-value).backward()
        optimiser.step()
    model.eval()
    return value.item()


def natural_step(model, x, y, lr=1.0):
    """One NGD step, which at rate 1 reaches the optimal q(u). Leaves the model in eval mode."""
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model.train(), len(y))
    optimiser = gpytorch.optim.NGD(model.variational_parameters(), num_data=len(y), lr=lr)
    optimiser.zero_grad()
    (-elbo(model(x), y)).backward()
    optimiser.step()
    return model.eval()
