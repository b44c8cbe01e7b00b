import copy
import pickle

import gpytorch
import pytest
import torch
from botorch.acquisition import LinearMCObjective, qKnowledgeGradient
from botorch.acquisition.multi_objective.hypervolume_knowledge_gradient import (
    qHypervolumeKnowledgeGradient,
)
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths, get_matheron_path_model
from gpytorch.likelihoods import BernoulliLikelihood, MultitaskGaussianLikelihood
from gpytorch.variational import IndependentMultitaskVariationalStrategy
from torch.testing import assert_close

from gpml_ovc import (
    IndependentOutputs,
    OnlineVariationalGP,
    OVCVariationalStrategy,
    qOnlineKnowledgeGradient,
)

from . import reference
from .cases import assert_moments, data, online_gp, rand, randn


def two_outputs(n):
    x, y = data(n)
    return x, torch.stack([y, 100 * x[:, 1] - 40 + randn(n)], dim=-1)


def test_each_output_is_its_own_model_with_its_own_gaps():
    (x, y), test = two_outputs(60), rand(4, 2)
    y[::3, 0] = y[1::4, 1] = torch.nan
    gp = OnlineVariationalGP(x[:40], y[:40]).fit().update(x[40:57], y[40:57])
    gp = gp.condition_on_observations(x[57:], y[57:])
    assert isinstance(gp, OnlineVariationalGP)
    posterior, scores = pickle.loads(pickle.dumps(gp)).posterior(test), 0
    for i in range(2):
        single = OnlineVariationalGP(x[:40], y[:40, i]).fit().update(x[40:], y[40:, i])
        expected = single.posterior(test)
        assert_close(
            (posterior.mean[:, i], posterior.variance[:, i]),
            (expected.mean[:, 0], expected.variance[:, 0]),
        )
        scores = scores + single.log_predictive(x[:6], y[:6, i]).nan_to_num()
    assert_close(gp.log_predictive(x[:6], y[:6]), scores)
    fresh = OnlineVariationalGP(x[:0], y[:0])
    fresh.load_state_dict(gp.state_dict())
    assert_moments(fresh.posterior(test), posterior)


def test_a_bad_value_in_one_output_changes_neither():
    x, y = two_outputs(10)
    y[:, 1] = y[:, 1] > 0
    gp = OnlineVariationalGP(x, y, likelihood=[None, BernoulliLikelihood()])
    with pytest.raises(ValueError, match="row 0 is 2"):
        gp.update(x[:1], [[0.5, 2]])
    with pytest.raises(ValueError, match="2 columns, one per output"):
        gp.update(x[:3], y[:3, 0])
    assert [s["rows_seen"] for s in gp.summary()] == [10, 10]
    assert gp.predict(x)[:, 1].max() < 1


@pytest.mark.parametrize("known_noise", [False, True])
@pytest.mark.parametrize("use", ["transform", "objective"])
def test_kg_equals_botorchs_on_a_batched_model(use, known_noise):
    (x, y), weights, X = two_outputs(12), 1 + rand(2), rand(3, 2 + 8, 2)
    stock = SingleTaskGP(x, y, rand(12, 2) if known_noise else None, input_transform=Normalize(2))
    stock.covar_module.lengthscale = 0.2 + rand(2, 1, 2)
    ours = OnlineVariationalGP.from_model(stock.eval())
    assert_moments(ours.posterior(X), stock.posterior(X))
    options = {"posterior_transform": ScalarizedPosteriorTransform(weights)}
    options = options if use == "transform" else {"objective": LinearMCObjective(weights)}
    values = []
    for kind, model in (
        (qKnowledgeGradient, stock),
        (qKnowledgeGradient, ours),
        (qOnlineKnowledgeGradient, stock),
    ):
        torch.manual_seed(1)
        values.append(kind(model, 8, **options)(X))
    assert_close(values[1], values[0])
    assert_close(values[2], values[0])


def test_constrained_kg_seeks_the_best_feasible_point_under_mixed_likelihoods():
    x = rand(150, 2)
    value = OnlineVariationalGP(x[:25], x[:25].sum(-1) + 0.2 * randn(25)).fit()
    fails = OnlineVariationalGP(x, x[:, 0] > 0.5, likelihood=BernoulliLikelihood()).fit()
    model = ModelListGP(value, fails)
    function = qOnlineKnowledgeGradient(model, 8, constraints=[lambda outcomes: outcomes[..., 1]])
    bounds = torch.stack([0 * x[0], 1 + 0 * x[0]])
    tree, _ = optimize_acqf(
        function, bounds, 1, 4, 64, return_full_tree=True, options={"maxiter": 50}
    )
    choice = tree[1:].median(0).values
    assert 0.25 < choice[0] < 0.55
    assert choice[1] > 0.8
    assert torch.autograd.gradcheck(function, rand(1, 9, 2).requires_grad_(), atol=1e-4)
    conditioned = model.condition_on_observations([x[:2]] * 2, x.new_tensor([[0.3, 1], [0.2, 0]]))
    expected = fails.condition_on_observations(x[:2], [1, 0]).posterior(x[:3])
    assert_moments(conditioned.models[1].posterior(x[:3]), expected)


def test_hypervolume_kg_runs_on_one_model_with_two_outputs():
    x, y = two_outputs(100)
    gp = OnlineVariationalGP(x, y, inducing_points=12)
    function = qHypervolumeKnowledgeGradient(gp, y.amin(0), num_fantasies=2, num_pareto=2)
    X = rand(1, 5, 2).requires_grad_()
    assert torch.autograd.gradcheck(function, X, atol=1e-4)


class MultitaskGP(gpytorch.models.ApproximateGP):
    def __init__(self, z):
        batch = torch.Size([2])
        q = gpytorch.variational.CholeskyVariationalDistribution(z.shape[-2], batch)
        base = OVCVariationalStrategy(self, z, q, jitter_val=1e-12)
        super().__init__(IndependentMultitaskVariationalStrategy(base, num_tasks=2))
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=batch)
        self.covar_module = gpytorch.kernels.MaternKernel(batch_shape=batch)
        self.covar_module.lengthscale = torch.tensor([0.2, 0.5]).view(2, 1, 1)
        self.likelihood = MultitaskGaussianLikelihood(2)
        self.likelihood.task_noises = torch.tensor([0.1, 0.3])
        self.to(z)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


@pytest.mark.parametrize("shape", [(8, 2), (2, 8, 2)])
def test_a_gpytorch_model_with_independent_outputs_conditions_and_updates(shape):
    z, x, y, test = rand(*shape), rand(30, 2), randn(30, 2), rand(4, 2)
    y[1, 0] = torch.nan
    model = MultitaskGP(z).eval()
    noise = model.likelihood.task_noises + model.likelihood.noise
    fantasy, updated = model.get_fantasy_model(x[:3], y[:3]), copy.deepcopy(model)
    updated.variational_strategy.update(x[:3], y[:3]).update(x[3:], y[3:])
    for i in range(2):
        kernel, seen = model.covar_module[i], ~y[:, i].isnan()
        few = seen & (torch.arange(30, device=x.device) < 3)

        def zero(x):
            return 0 * x[:, 0]

        exact = reference.exact_gp(kernel, zero, x[few], y[few, i], noise[i], test)
        sparse = reference.sgpr(
            kernel, zero, z.expand(2, 8, 2)[i], x[seen], y[seen, i], noise[i], test
        )
        for output, (mean, covariance) in ((fantasy(test), exact), (updated(test), sparse)):
            assert_close((output.mean[:, i], output.variance[:, i]), (mean, covariance.diagonal()))


def test_joint_draws_have_the_moments_and_base_samples_of_a_stock_list():
    x, y = data(30)
    ours = OnlineVariationalGP(x, torch.stack([y, 3 * y.cos()], -1))
    X, sampler = rand(4, 3, 2), SobolQMCNormalSampler(torch.Size([16]), seed=0)
    posterior, expected = ours.posterior(X), ModelListGP(*ours.models).posterior(X)
    assert_close(posterior.variance, expected.variance)
    assert_close(posterior.distribution.covariance_matrix, expected.distribution.covariance_matrix)
    assert_close(sampler(posterior), sampler(expected))


def test_each_output_gets_its_own_column_of_observation_noise():
    models, x, noise = [online_gp(*data(10)) for _ in range(3)], rand(4, 2), rand(4, 3)
    ours = IndependentOutputs(*models)
    expected = ours.posterior(x).variance + noise
    for model in (ours, ModelListGP(*models)):
        assert_close(model.posterior(x, observation_noise=noise).variance, expected)
    for given in (noise, noise[:, 1:]):
        assert_close(ours.posterior(x, [1, 2], given).variance, expected[:, 1:])
    with pytest.raises(ValueError, match="3 columns"):
        ours.posterior(x, observation_noise=noise[:, :2])


def test_paths_of_several_outputs_follow_their_posteriors():
    (x, y), test = data(30), rand(5, 2)
    gp = OnlineVariationalGP(x, torch.stack([y, 10 - y], -1))
    draws = torch.stack(draw_matheron_paths(gp, torch.Size([512]))(test), -1)
    assert_close(draws.mean(0), gp.posterior(test).mean, atol=0.1, rtol=0)
    assert get_matheron_path_model(gp)(test).shape == (5, 2)
