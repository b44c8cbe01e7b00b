"""BoTorch's own consumers, unmodified, on our model.

While the data fit the budget each must give the value that it gives on an exact GP. Gradients are
checked against finite differences: an exact GP's own are wrong once a fantasy's variance enters.
"""

from functools import partial

import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition.cost_aware import InverseCostWeightedUtility
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.multi_objective.hypervolume_knowledge_gradient import (
    qHypervolumeKnowledgeGradient,
)
from botorch.acquisition.multi_step_lookahead import make_best_f
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from botorch.acquisition.preference import (
    AnalyticExpectedUtilityOfBestOption,
    qExpectedUtilityOfBestOption,
)
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import expand_trace_observations, project_to_target_fidelity
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelList, ModelListGP, SingleTaskGP
from botorch.models.approximate_gp import ApproximateGPyTorchModel
from botorch.models.cost import AffineFidelityCostModel
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.sampling import ListSampler, SobolQMCNormalSampler
from botorch.sampling.pathwise import (
    draw_kernel_feature_paths,
    draw_matheron_paths,
    get_matheron_path_model,
)
from gpytorch.kernels import RBFKernel
from torch.testing import assert_close

from gpml_ovc import OnlineVariationalGP

from .cases import UserGP, assert_moments, data, modules, natural_step, online_gp, rand, randn


def sobol(count):
    return SobolQMCNormalSampler(torch.Size([count]))


def hypervolume_kg(model, pending, **options):
    return qHypervolumeKnowledgeGradient(
        ModelListGP(model, model),
        ref_point=-3 + 0 * rand(2),
        num_fantasies=2,
        num_pareto=2,
        X_pending=pending,
        **options,
    )


# name: (points per evaluation, builder from a model and pending points)
CONSUMERS = {
    "KG": (2 + 4, lambda m, p: acq.qKnowledgeGradient(m, 4, X_pending=p)),
    "KG with an objective": (
        2 + 4,
        lambda m, p: acq.qKnowledgeGradient(
            m, 4, objective=acq.GenericMCObjective(lambda y, X: y[..., 0].tanh()), X_pending=p
        ),
    ),
    "multi-fidelity KG": (
        1 + 4,
        lambda m, p: acq.qMultiFidelityKnowledgeGradient(
            m,
            4,
            X_pending=p,
            current_value=-2 + rand(1)[0],
            cost_aware_utility=InverseCostWeightedUtility(AffineFidelityCostModel().to(rand(1))),
            project=lambda X: project_to_target_fidelity(X, {1: 1.0}, d=2),
            expand=lambda X: expand_trace_observations(X, [1], 1),
        ),
    ),
    "multi-step": (
        2 + 3 + 6,
        lambda m, p: acq.qMultiStepLookahead(m, [1, 1], [3, 2], X_pending=p),
    ),
    "multi-step EI": (
        1 + 3,
        lambda m, p: acq.qMultiStepLookahead(
            m,
            [1],
            [3],
            valfunc_cls=[None, acq.qLogExpectedImprovement],
            valfunc_argfacs=[None, make_best_f],
            inner_mc_samples=[None, 16],
        ),
    ),
    "integrated variance": (
        2,
        lambda m, p: acq.qNegIntegratedPosteriorVariance(m, rand(300, 2), X_pending=p),
    ),
    "MES": (1, lambda m, p: acq.qMaxValueEntropy(m, rand(20, 2), 4, X_pending=p)),
    "GIBBON": (1, lambda m, p: acq.qLowerBoundMaxValueEntropy(m, rand(20, 2), X_pending=p)),
    "JES": (
        2,
        lambda m, p: qJointEntropySearch(m, rand(3, 2), 2 + rand(3, 1), False, X_pending=p),
    ),
    "PES": (1, lambda m, p: qPredictiveEntropySearch(m, rand(2, 2), X_pending=p)),
    "hypervolume KG": (1 + 4, hypervolume_kg),
    "log NEI": (
        2,
        lambda m, p: acq.qLogNoisyExpectedImprovement(m, rand(9, 2), sobol(32), X_pending=p),
    ),
    "log EI": (2, lambda m, p: acq.qLogExpectedImprovement(m, 1.0, sobol(32), X_pending=p)),
    "analytic log EI": (1, lambda m, p: acq.LogExpectedImprovement(m, 1.0)),
    "qEUBO": (2, lambda m, p: qExpectedUtilityOfBestOption(m, sampler=sobol(32), X_pending=p)),
}


def value_and_gradient(name, model, pending):
    torch.manual_seed(5)
    count, build = CONSUMERS[name]
    X = rand(3, count, 2).requires_grad_()
    function = build(model, rand(2, 2) if pending else None)
    value = function(X)
    return function, X, value, torch.autograd.grad(value.sum(), X)[0]


def sparse_model(**options):
    x, y = data(200)
    gp = OnlineVariationalGP(x[:80], 1 + y[:80] / 2, inducing_points=12, num_recent=4, **options)
    return gp.fit(10).update(x[80:], 1 + y[80:] / 2)


@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize("name", CONSUMERS)
def test_it_gives_the_exact_gps_value(name, pending):
    x, y = data(15)
    stock = SingleTaskGP(x, y.unsqueeze(-1), **modules(), outcome_transform=None)
    ours = online_gp(x[:10], y[:10]).update(x[10:], y[10:])
    actual, expected = (value_and_gradient(name, m, pending)[2] for m in (ours, stock))
    assert_close(actual, expected, atol=1e-7, rtol=1e-7)


# PES stops its inner iteration at a threshold, so its value is not smooth on any model.
@pytest.mark.parametrize("name", [name for name in CONSUMERS if name != "PES"])
def test_its_gradient_is_right_on_a_sparse_model_with_transforms(name):
    model = sparse_model(input_transform=Normalize(2))
    function, X, _, gradient = value_and_gradient(name, model, pending=True)
    step = 1e-6 * randn(*X.shape)
    difference = (function(X + step) - function(X - step)).sum() / 2
    assert_close(difference, (gradient * step).sum(), atol=1e-11, rtol=1e-3)


@pytest.mark.parametrize("noiseless", [False, True])
def test_entropy_searches_do_not_depend_on_transforms(noiseless):
    """On a stock model JES transforms inputs twice, and GIBBON mixes units."""
    (x, y), optima, X, pending = data(15), rand(3, 2), rand(4, 1, 2), rand(2, 2)
    bounds = torch.stack([0 * x[0], 10 + 0 * x[0]])
    values = []
    for stretch, transform in ((1, None), (10, Normalize(2, bounds=bounds))):
        gp = online_gp(stretch * x, y, input_transform=transform)
        torch.manual_seed(1)
        jes = qJointEntropySearch(gp, stretch * optima, 2 + optima[:, :1], noiseless)
        gibbon = acq.qLowerBoundMaxValueEntropy(gp, stretch * x, X_pending=stretch * pending)
        values.append((jes(stretch * X), gibbon(stretch * X)))
    assert_close(*values)


def test_kg_evaluate_equals_the_exact_gps():
    x, y = data(12)
    bounds, X, values = torch.stack([0 * x[0], 1 + 0 * x[0]]), rand(2, 1, 2), []
    for model in (
        online_gp(x, y),
        SingleTaskGP(x, y[:, None], **modules(), outcome_transform=None),
    ):
        torch.manual_seed(1)
        function = acq.qKnowledgeGradient(model, 4, X_pending=x[:1])
        values.append(function.evaluate(X, bounds=bounds, num_restarts=3, raw_samples=32))
    assert_close(*values, atol=1e-4, rtol=0)


def test_decoupled_hypervolume_kg_hands_members_no_points():
    function = hypervolume_kg(
        sparse_model(),
        None,
        sampler=ListSampler(sobol(2), sobol(2)),
        X_evaluation_mask=torch.tensor([[True, False]]),
    )
    assert function(rand(3, 5, 2)).isfinite().all()


@pytest.mark.parametrize("name", ["KG", "multi-step", "log NEI", "MES"])
def test_it_runs_under_optimize_acqf(name):
    function, X, start, _ = value_and_gradient(name, sparse_model(), pending=True)
    bounds = torch.stack([0 * X[0, 0], 1 + 0 * X[0, 0]]).detach()
    q = function.get_augmented_q_batch_size(1) if name == "multi-step" else 1
    options = {"maxiter": 20, "sample_around_best": True}
    candidate, value = optimize_acqf(function, bounds, q, 3, 32, options=options)
    assert candidate.shape == (1, 2)
    assert value > start.min()


def test_analytic_eubo_and_thompson_sampling():
    gp, X = sparse_model(), rand(4, 2, 2)
    sampled = qExpectedUtilityOfBestOption(gp, sampler=sobol(4096))(X)
    assert_close(AnalyticExpectedUtilityOfBestOption(gp)(X), sampled, atol=1e-3, rtol=0)
    chosen = MaxPosteriorSampling(gp, replacement=False)(rand(400, 2), num_samples=3)
    assert gp.posterior(chosen).mean.min() > 1.6
    assert PathwiseThompsonSampling(gp)(X).shape == (4,)
    assert get_matheron_path_model(gp).posterior(X).mean.shape == (4, 2, 1)


def assert_draws_match(draws, mean, covariance):
    deviation = covariance.diagonal().sqrt()
    assert ((draws.mean(0) - mean).abs() < 0.1 * deviation).all()
    assert_close(draws.std(0), deviation, atol=0, rtol=0.2)


@pytest.mark.parametrize("conditioned", [False, True])
def test_paths_have_the_posteriors_moments(conditioned):
    x, y = data(150)
    gp = OnlineVariationalGP(9 * x, 4 + 7 * y, inducing_points=12, input_transform=Normalize(2))
    gp.update([[12.0, 12.0]], [30.0])
    test = torch.cat([9 * rand(4, 2), x.new_tensor([[12, 12], [-3, 4]])])
    if conditioned:
        gp = gp.condition_on_observations(test[-1:], [-20.0])
    many_features = partial(draw_kernel_feature_paths, num_features=8192)
    draws = draw_matheron_paths(gp, torch.Size([2048]), many_features)(test)
    posterior = gp.posterior(test).distribution
    assert_draws_match(draws, posterior.mean, posterior.covariance_matrix)


def test_paths_work_on_the_strategy():
    (x, y), test = data(100), rand(5, 2)
    model = UserGP(rand(12, 2), learn_inducing_locations=False)
    model.covar_module = RBFKernel().to(x).initialize(lengthscale=0.2)  # suits random features
    natural_step(model, x[:50], y[:50])
    model.variational_strategy.update(x[50:], y[50:])
    wrapper = ApproximateGPyTorchModel(model, model.likelihood)
    wrapper.train_inputs = (x,)
    draws = draw_matheron_paths(wrapper, torch.Size([2048]))(test)
    assert_draws_match(draws, model(test).mean, model(test).covariance_matrix)


def test_model_lists_predict_condition_and_fantasize_through_their_members():
    members = sparse_model(input_transform=Normalize(2)), sparse_model()
    (x, y), test = data(3), rand(4, 2)
    Y = torch.stack([y, -y], dim=-1)
    conditioned = ModelListGP(*members).eval().condition_on_observations([x, x], Y)
    for i, (member, after) in enumerate(zip(members, conditioned.models, strict=True)):
        expected = member.condition_on_observations(x, Y[:, i]).posterior(test)
        assert_moments(after.posterior(test), expected)
        assert_close(conditioned.posterior(test).variance[..., i].ravel(), expected.variance[:, 0])
    for kind in (ModelListGP, ModelList):
        models = kind(*members)
        assert models.fantasize(x, sobol(5)).posterior(test).mean.shape == (5, 4, 2)
        restored = kind(sparse_model(input_transform=Normalize(2)), sparse_model())
        restored.load_state_dict(models.state_dict())
        assert_close(restored.posterior(test).mean, models.posterior(test).mean)
