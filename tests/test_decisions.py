import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition.cost_aware import InverseCostWeightedUtility
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.acquisition.utils import expand_trace_observations, project_to_target_fidelity
from botorch.models import SingleTaskGP
from botorch.models.cost import AffineFidelityCostModel
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf, optimize_acqf_mixed
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.likelihoods import PoissonLikelihood
from scipy.optimize import lsq_linear
from torch.testing import assert_close

from gpml_ovc import (
    GPML,
    LookaheadThompsonSampling,
    OnlineVariationalGP,
    Tasks,
    TrustRegion,
    maximize,
    qOnlineIntegratedVariance,
    qOnlineKnowledgeGradient,
    qOnlineLookahead,
)
from gpml_ovc.acquisition.climbing import climb
from gpml_ovc.acquisition.thompson import Field

from . import reference
from .cases import data, modules, moments, online_gp, rand, randn, signal


def unit_box(d=2):
    return torch.stack([0 * rand(d), 1 + 0 * rand(d)])


def stock(n=15):
    x, y = data(n)
    return SingleTaskGP(x, y[:, None], **modules())


def test_lookahead_has_botorchs_value_and_the_right_gradient():
    model, X = stock(), rand(2, 1 + 3 + 6, 2).requires_grad_()
    ours = qOnlineLookahead(model, num_fantasies=[3, 2], X_pending=rand(1, 2))
    theirs = acq.qMultiStepLookahead(
        model, [1, 1], samplers=list(ours.samplers), X_pending=ours.X_pending
    )
    assert_close(ours(X), theirs(X))
    assert torch.autograd.gradcheck(ours, X)


@pytest.mark.parametrize("counts", [False, True])
def test_lookahead_starts_well_and_is_worth_more_than_one_step(counts):
    x, y = data(12)
    gp = (
        online_gp(x, y.exp().round(), likelihood=PoissonLikelihood()) if counts else online_gp(x, y)
    )
    one_step = qOnlineKnowledgeGradient(gp, 8)
    samplers = [one_step.sampler, SobolQMCNormalSampler(torch.Size([32]))]
    values = []
    for function in (qOnlineLookahead(gp, samplers=samplers), one_step):
        candidates, value = optimize_acqf(function, unit_box(), 2, 4, 64, options={"maxiter": 100})
        assert candidates.shape == (2, 2)
        values.append(value)
    assert values[0] > values[1]


def test_integrated_variance_equals_botorchs_and_follows_the_model():
    model, points, X = stock(), rand(50, 2), rand(4, 2, 2).requires_grad_()
    ours = qOnlineIntegratedVariance(model, points, X_pending=points[:1])
    assert_close(
        ours(X), acq.qNegIntegratedPosteriorVariance(model, points, X_pending=points[:1])(X)
    )
    assert torch.autograd.gradcheck(ours, X)
    gp = online_gp(*data(100), inducing_points=12)
    ours, theirs = (
        qOnlineIntegratedVariance(gp, points),
        acq.qNegIntegratedPosteriorVariance(gp, points),
    )
    ours(X)
    gp.update(*data(9))
    assert_close(ours(X), theirs(X))


def test_multi_fidelity_kg_equals_botorchs():
    model, X = stock(), rand(3, 2 + 4, 2).requires_grad_()
    options = {
        "current_value": rand(1)[0],
        "cost_aware_utility": InverseCostWeightedUtility(AffineFidelityCostModel().to(X)),
        "project": lambda X: project_to_target_fidelity(X, {1: 1.0}, d=2),
        "expand": lambda X: expand_trace_observations(X, [1], 1),
        "X_pending": rand(1, 2),
    }
    ours = qOnlineKnowledgeGradient(model, 4, **options)
    assert_close(ours(X), acq.qMultiFidelityKnowledgeGradient(model, 4, ours.sampler, **options)(X))
    assert torch.autograd.gradcheck(ours, X)


def test_mixed_kg_takes_the_inner_maximum_over_all_categories():
    x = torch.cat([rand(30, 1), (torch.arange(30) % 3).to(rand(1))[:, None]], dim=-1)
    y = torch.sin(5 * x[:, 0] + 2 * x[:, 1]) - 2 * (x[:, 1] == 0) + 0.3 * randn(30)
    gp = OnlineVariationalGP(x, y, cat_dims=[1]).fit()
    function, bounds = qOnlineKnowledgeGradient(gp, 16), x.new_tensor([[0, 0], [1, 2]])
    grid = torch.cartesian_prod(torch.linspace(0, 1, 200), torch.arange(3.0)).to(x)
    for category in (0.0, 1.0):  # the first is so poor that it is never the final choice
        candidate, value = optimize_acqf(function, bounds, 1, 4, 32, fixed_features={1: category})
        best = gp.fantasize(candidate[None], function.sampler).posterior(grid).mean.amax(-2).mean()
        assert_close(value, best, atol=0.02, rtol=0)
    candidate, _ = optimize_acqf_mixed(
        function, bounds, 1, 3, [{1: c} for c in (0.0, 1.0, 2.0)], 32
    )
    assert candidate[0, 1] != 0


@pytest.mark.parametrize("n", [40, 1500])
def test_a_field_has_the_posteriors_moments(n):
    gp, x = online_gp(*data(100), inducing_points=12), rand(n, 2)
    field, (mean, covariance) = Field.of(gp._state, x), moments(gp.posterior(x))
    assert_close(field.mean, mean)
    assert_close(
        field.root @ field.root.mT + field.unexplained.diag(),
        covariance,
        atol=1e-8 if n == 40 else 2e-3,
        rtol=0,
    )
    where, values = torch.tensor([0, 1], device=x.device), x.new_tensor([3.0, -1.0])
    draws = field.draw_given(where.expand(2000, 2), values.expand(2000, 2), 0.01 + 0 * mean)[:, 2:6]
    mean, covariance = reference.condition(mean[:6], covariance[:6, :6], values, 0.01)
    assert_close(draws.mean(0), mean, atol=0.05, rtol=0)
    assert_close(draws.var(0), covariance.diagonal(), atol=0, rtol=0.15)


@pytest.mark.parametrize("depth", [0, 4])
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_thompson_sampling_picks_distinct_good_candidates(depth, sign):
    gp, candidates = OnlineVariationalGP(*data(300)).fit(), rand(3000, 2)
    transform = ScalarizedPosteriorTransform(sign + 0 * rand(1))
    picks = LookaheadThompsonSampling(gp, None, transform, False, depth)(candidates, num_samples=5)
    assert len(picks.unique(dim=0)) == 5
    assert (sign * signal(picks)).min() > (sign * signal(candidates)).quantile(0.85)
    assert gp.summary()["rows_seen"] == 300


def test_a_trust_region_grows_shrinks_and_follows_the_lengthscales():
    bounds = torch.stack([0 * rand(2), 100 + 0 * rand(2)])
    region = TrustRegion(bounds, length=0.2, successes_to_grow=2).update([[50, 50], [9, 9]], [1, 0])
    assert_close(region.box(), bounds.new_tensor([[40, 40], [60, 60]]))
    gp = online_gp(*data(3), input_transform=Normalize(2, bounds=bounds))
    gp.covar_module.base_kernel.lengthscale = bounds.new_tensor([0.1, 0.4])
    assert_close(region.box(gp), bounds.new_tensor([[45, 30], [55, 70]]))
    assert region.update([50, 51], 2).update([50, 52], 3).length == 0.4
    assert region.update(rand(4, 2), [0, 0, torch.nan, 3.001]).length == 0.2
    lower, upper = region.box()
    assert ((lower <= region.candidates(count=50)) & (region.candidates(count=50) <= upper)).all()


@pytest.mark.filterwarnings("ignore:Optimization failed", "ignore:Unknown solver options")
@pytest.mark.parametrize("method", ["log EI", "KG", "trust region"])
def test_a_loop_on_a_full_budget_keeps_improving_and_moving(method):
    def truth(x):
        return -(x - 0.3).square().sum(-1).sqrt()

    x = rand(150, 3)
    gp, region = (
        OnlineVariationalGP(x, truth(x), inducing_points=24).fit(),
        TrustRegion(unit_box(3)),
    )
    region.update(x, truth(x))
    tried = []
    for step in range(45):
        if region.is_collapsed and method == "trust region":
            break
        if method == "trust region":
            new = LookaheadThompsonSampling(gp, replacement=False)(region.candidates(gp, 300), 2)
        else:
            best = region.best_y
            function = (
                qOnlineKnowledgeGradient(gp, 8)
                if method == "KG"
                else acq.qLogExpectedImprovement(gp, best)
            )
            options = {
                "maxiter": 15,
                "sample_around_best": True,
                "num_inner_restarts": 2,
                "raw_inner_samples": 64,
            }
            new, _ = optimize_acqf(function, unit_box(3), 2, 2, 32, options=options)
        tried.append(new)
        region.update(new, truth(new))
        gp.update(new, truth(new))
        if step % 15 == 14:
            gp.fit()
    assert region.best_y > 0.25 * truth(x).max()
    assert len(torch.cat(tried[-15:]).round(decimals=5).unique(dim=0)) > 24


@pytest.mark.parametrize("misleading", [False, True])
def test_optimisation_from_past_tasks(misleading):
    def bump(x, centre):
        return -(x - centre).square().sum(-1)

    x, pool = rand(60, 30, 3), rand(1000, 3)
    past = Tasks.from_pairs(zip(x, bump(x, 0.25 + 0.05 * randn(60, 1, 3)), strict=True))
    learner, regrets = GPML(num_inducing_tasks=4).fit(past, (0, 10), steps=300), {}
    values = bump(pool, 0.8) + 0.3 * torch.sin(5 * pool[:, 0]) if misleading else bump(pool, 0.28)
    for name, build in (
        ("warm", learner.adapt),
        ("cold", lambda x, y: OnlineVariationalGP(x, y).fit()),
    ):
        seen = [0]
        for _ in range(20 if misleading else 3):
            scores = acq.LogExpectedImprovement(
                build(pool[seen], values[seen]), values[seen].max()
            )(pool[:, None])
            seen.append(
                scores.index_fill(0, torch.tensor(seen, device=pool.device), -1e9).argmax().item()
            )
        regrets[name] = (values.max() - values[seen].max()).item()
    assert regrets["warm"] < (regrets["cold"] + 0.03 if misleading else min(0.01, regrets["cold"]))


def test_climbing_finds_the_maxima_of_skewed_bowls_inside_and_outside_a_box():
    bounds, root = (
        torch.stack([0 * rand(4), 1000 + 0 * rand(4)]),
        randn(4, 4) + 2 * torch.eye(4).to(rand(1)),
    )
    centres = 1000 * (2 * rand(6, 1, 4) - 0.5)
    found, values = climb(
        lambda x: -1e-9 * ((x - centres) @ root).square().sum((1, 2)),
        1000 * rand(6, 1, 4),
        bounds,
        200,
    )
    A = root.mT.numpy(force=True)
    for point, value, centre in zip(found, values, centres.numpy(force=True), strict=True):
        expected = lsq_linear(A, A @ centre[0], (0, 1000), method="bvls")
        assert_close(point[0].cpu(), torch.tensor(expected.x), atol=1.0, rtol=0)
        assert value.item() == pytest.approx(-2e-9 * expected.cost, abs=1e-8)


@pytest.mark.filterwarnings("ignore:Optimization failed")
@pytest.mark.parametrize("constrained", [False, True])
def test_maximize_does_as_well_as_botorchs_optimiser_on_kg(constrained):
    x, y = data(20, 3)
    gp = OnlineVariationalGP(x, torch.stack([y, x.sum(-1) - 1.2], -1) if constrained else y).fit()
    kg = qOnlineKnowledgeGradient(gp, 16, constraints=[lambda Y: Y[..., 1]] * constrained)
    candidates, value = maximize(kg, unit_box(3).tolist(), q=2, num_restarts=6, raw_samples=64)
    assert candidates.shape == (2, 3)
    assert ((candidates >= 0) & (candidates <= 1)).all()
    assert value > optimize_acqf(kg, unit_box(3), 2, 6, 64, {"maxiter": 100})[1] - 2e-3


def test_maximize_reaches_the_best_of_a_grid_and_keeps_a_fixed_column():
    function = acq.UpperConfidenceBound(online_gp(*data(15)), 2.0)
    bounds = unit_box()
    bounds[:, 1] = 0.25
    grid = bounds[0] + torch.linspace(0, 1, 2000).to(bounds)[:, None] * (bounds[1] - bounds[0])
    candidate, value = maximize(function, bounds)
    assert candidate[0, 1] == 0.25
    assert_close(value, function(grid[:, None]).max().detach(), atol=1e-5, rtol=0)
    assert_close(value, function(candidate[None])[0].detach())


def test_kg_on_an_empty_model_and_with_arrays_gives_points():
    gp = OnlineVariationalGP(rand(0, 2), rand(0))
    kg = qOnlineKnowledgeGradient(gp, 4, X_pending=[[0.5, 0.5]])
    assert maximize(kg, unit_box(), 2, 2, 8, max_steps=3)[0].isfinite().all()
    assert LookaheadThompsonSampling(gp)(rand(9, 2).tolist(), 2).shape == (2, 2)


def test_the_constrained_objective_has_botorchs_values():
    x, y = data(20)
    gp, constraints = OnlineVariationalGP(x, torch.stack([y, -y], -1)), [lambda Y: Y[..., 1]]
    ours, samples = qOnlineKnowledgeGradient(gp, constraints=constraints).objective, randn(9, 3, 2)
    theirs = acq.ConstrainedMCObjective(ours.objective, constraints, ours.infeasible_cost, ours.eta)
    assert_close(ours(0.1 * samples), theirs(0.1 * samples))


def test_constrained_kg_respects_a_skewed_constraint_in_raw_units():
    x = torch.linspace(0, 1, 60).to(rand(1))[:, None]
    gp = OnlineVariationalGP(x, torch.cat([x, (9 * x).exp()], -1), 1e-6).fit()
    kg = qOnlineKnowledgeGradient(gp, 8, constraints=[lambda Y: Y[..., 1] - 2])
    grid = torch.linspace(0, 1, 1000).to(x)[:, None, None]
    best = grid[kg.objective(gp.posterior(grid).mean).argmax()]
    assert 1.4 < (9 * best).exp() < 2


def test_mixed_kg_evaluates_over_all_categories_and_notices_new_ones():
    x = torch.cat([rand(40, 1), (torch.arange(40) % 3).to(rand(1))[:, None]], dim=-1)
    y = torch.sin(6 * x[:, 0]) + 3 * (x[:, 1] == 1)
    gp = OnlineVariationalGP(x, y, cat_dims=[1]).fit()
    kg, bounds = qOnlineKnowledgeGradient(gp, 16), x.new_tensor([[0, 0], [1, 3]])
    assert kg.evaluate(x[:1, None], bounds).item() == pytest.approx(4, abs=0.1)
    gp.update(x * x.new_tensor([1, 0]) + x.new_tensor([0, 3]), torch.sin(6 * x[:, 0]) + 5)
    assert kg.evaluate(x[:1, None], bounds).item() == pytest.approx(6, abs=0.15)


def test_a_trust_region_grows_on_steady_gains_whatever_the_offset():
    region = TrustRegion(unit_box())
    for step in range(15):
        region.update(rand(1, 2), [1000 + 0.1 * step])
    assert region.length == 1.6
