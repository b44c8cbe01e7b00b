import copy
import math
import pickle

import gpytorch
import pytest
import torch
from botorch.acquisition import qKnowledgeGradient, qLowerBoundMaxValueEntropy
from botorch.acquisition.preference import qExpectedUtilityOfBestOption
from botorch.models import PairwiseGP
from botorch.models.transforms import Standardize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch import likelihoods
from gpytorch.variational import NaturalVariationalDistribution, VariationalStrategy
from scipy.stats import spearmanr
from torch.testing import assert_close

from examples.volatility import VolatilityLikelihood
from gpml_ovc import (
    BinomialLikelihood,
    LevelSetLookahead,
    LogPoissonLikelihood,
    OnlineVariationalGP,
    PairwiseLikelihood,
    qOnlineKnowledgeGradient,
)
from gpml_ovc.ovc.search import SiteError

from .cases import (
    UserGP,
    assert_moments,
    modules,
    moments,
    natural_step,
    online_gp,
    rand,
    randn,
    signal,
)


def student_t():
    likelihood = likelihoods.StudentTLikelihood()
    likelihood.noise, likelihood.deg_free = 0.1, 4.0
    return likelihood


def beta():
    likelihood = likelihoods.BetaLikelihood()
    likelihood.scale = 12.0
    return likelihood


LIKELIHOODS = {
    "Bernoulli": likelihoods.BernoulliLikelihood,
    "Poisson": likelihoods.PoissonLikelihood,
    "negative binomial": likelihoods.NegativeBinomialLikelihood,
    "Beta": beta,
    "Student-t": student_t,
    "binomial": lambda: BinomialLikelihood(10),
    "log Poisson": LogPoissonLikelihood,
    "volatility": VolatilityLikelihood,
}
EACH = pytest.mark.parametrize("name", LIKELIHOODS)


def sample(name, n):
    x, likelihood = rand(n, 2), LIKELIHOODS[name]().to(rand(1))
    return x, likelihood.forward(signal(x)).sample(), likelihood


def tilted(likelihood, mean, variance, y, width=10):
    """The evidence, mean and variance of f given y, on a fine grid."""
    f = mean + variance**0.5 * torch.linspace(-width, width, 40_001).to(y)
    log_joint = likelihood.forward(f).log_prob(y) + torch.distributions.Normal(
        mean, variance**0.5
    ).log_prob(f)
    p = log_joint.softmax(0)
    return log_joint.logsumexp(0) + (f[1] - f[0]).log(), p @ f, p @ (f - p @ f).square()


@EACH
def test_one_observation_against_quadrature(name):
    x, y, likelihood = sample(name, 31)
    gp = online_gp(x[:30], y[:30], likelihood=likelihood)
    before = gp.posterior(x[30:])
    evidence, mean, variance = tilted(likelihood, before.mean.item(), before.variance.item(), y[30])
    assert_close(gp.log_predictive(x[30:], y[30:])[0], evidence, atol=2e-3, rtol=0)
    after = gp.condition_on_observations(x[30:], y[30:]).posterior(x[30:])
    assert_close(after.mean[0, 0], mean, atol=0.06 * variance.sqrt().item(), rtol=0)
    assert_close(
        after.variance[0, 0],
        variance,
        atol=0,
        rtol={"Student-t": 0.25, "volatility": 0.12}.get(name, 0.06),
    )


@pytest.mark.parametrize(
    ("method", "expected"), [("natural", (0.236, 0.360)), ("laplace", (0.221, 0.358))]
)
def test_a_probit_label_has_the_known_moments(method, expected, device):
    parts = modules(1)
    parts["mean_module"].constant, parts["covar_module"].outputscale = -0.079, 0.453
    parts["likelihood"] = likelihoods.BernoulliLikelihood()
    gp = OnlineVariationalGP(rand(0, 1), [], **parts, site_method=method).update([0.5], [True])
    posterior = gp.posterior([0.5])
    assert (posterior.mean.item(), posterior.variance.item()) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("name", ["Bernoulli", "Poisson", "negative binomial", "binomial"])
def test_a_batch_equals_gpytorchs_optimal_q(name):
    (x, y, likelihood), z, test = sample(name, 300), rand(12, 2), rand(6, 2)
    stock = UserGP(z, NaturalVariationalDistribution, VariationalStrategy, jitter_val=1e-10)
    stock.likelihood = likelihood
    for _ in range(30):
        natural_step(stock, x, y, lr=0.5)
    gp = online_gp(x, y, likelihood=likelihood, inducing_points=z, move_inducing_points=False)
    assert_moments(gp.posterior(test), stock(test), 2e-3)
    user = UserGP(z, learn_inducing_locations=False).eval()
    user.variational_strategy.update(x, y, likelihood=likelihood)
    assert_moments(user(test), stock(test), 2e-3)


@EACH
def test_fit_stream_save_and_look_ahead(name):
    x, y, likelihood = sample(name, 900)
    truth = likelihood.forward(signal(x[600:])).log_prob(y[600:]).mean()
    gp = OnlineVariationalGP(
        x[:150], y[:150], likelihood=likelihood, inducing_points=20, memory_size=200
    )
    gp.fit(30)
    for rows in torch.arange(150, 600).split(15):
        gp.update(x[rows], y[rows])
    assert gp.log_predictive(x[600:], y[600:]).mean() > truth - 0.06
    assert gp.fit(10).log_predictive(x[600:], y[600:]).mean() > truth - 0.06
    assert hasattr(gp, "outcome_transform") == (name == "Student-t")
    assert_moments(pickle.loads(pickle.dumps(gp)).posterior(x[:4]), gp.posterior(x[:4]))

    ours, X = qOnlineKnowledgeGradient(gp, 4, X_pending=x[:1]), rand(2, 6, 2).requires_grad_()
    assert_close(ours(X), qKnowledgeGradient(gp, 4, ours.sampler, X_pending=x[:1])(X))
    assert torch.autograd.gradcheck(ours, X, atol=1e-4)
    assert qLowerBoundMaxValueEntropy(gp, x[:20])(X[:, :1]).isfinite().all()


@EACH
def test_the_strategy_conditions_and_streams_like_the_model(name):
    (x, y, likelihood), test = sample(name, 120), rand(5, 2)
    user = UserGP(rand(20, 2), jitter_val=1e-10).eval()
    user.likelihood = likelihood
    expected = online_gp(x[:6], y[:6], likelihood=likelihood).posterior(test)
    assert_moments(user.get_fantasy_model(x[:6], y[:6])(test), expected, 1e-3)
    for rows in torch.arange(120).split(8):
        user.variational_strategy.update(x[rows], y[rows])
    batch = online_gp(x, y, likelihood=likelihood).posterior(test).distribution
    assert ((user(test).mean - batch.mean).abs() < batch.stddev).all()


def test_conditioning_on_labels_is_batched_and_differentiable():
    x, y, likelihood = sample("Bernoulli", 30)
    gp, test, new = online_gp(x, y, likelihood=likelihood), rand(3, 2), rand(4, 2, 2)
    labels = x.new_tensor([[0, 1], [1, 1], [0, math.nan], [0, 0]])
    batch = gp.condition_on_observations(new, labels[..., None]).posterior(test)
    for i in range(4):
        alone = gp.condition_on_observations(new[i], labels[i]).posterior(test)
        assert_moments(alone, tuple(m[i] for m in moments(batch)), 1e-3)

    def predict(x):
        posterior = gp.condition_on_observations(x, labels[0]).posterior(test)
        return posterior.mean, posterior.variance

    assert torch.autograd.gradcheck(predict, new[0].requires_grad_(), eps=1e-4, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_bernoulli_kg_agrees_with_enumeration(seed):
    torch.manual_seed(seed)
    x, y, likelihood = sample("Bernoulli", 25)
    gp, pool = online_gp(x, y, likelihood=likelihood), rand(60, 2)
    outcomes = pool.new_tensor([0, 1]).view(2, 1, 1, 1).expand(2, 60, 1, 1)
    both, chance = gp.condition_on_observations(pool[:, None], outcomes), gp.predict(pool)[:, 0]

    def enumerated(choices):
        best = both.posterior(choices).mean.amax((-2, -1))
        return (1 - chance) * best[0] + chance * best[1] - gp.posterior(choices).mean.max()

    exact = qOnlineKnowledgeGradient(gp).evaluate_pool(pool)
    assert_close(exact, enumerated(torch.cat([pool, x])), atol=1e-3, rtol=0)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 70).to(x)] * 2)
    fantasies = gp.fantasize(pool[:, None], SobolQMCNormalSampler(torch.Size([64])))
    sampled = fantasies.posterior(grid).mean.amax((-2, -1)).mean(0)
    expected = enumerated(grid)
    matters = expected > 1e-5  # the rest are ties at zero
    assert spearmanr(expected[matters].cpu(), sampled[matters].cpu()).statistic > 0.95


def test_predict_gives_probabilities_and_rates():
    for name in ("Bernoulli", "log Poisson", "binomial"):
        x, y, likelihood = sample(name, 40)
        gp = online_gp(x, y, likelihood=likelihood)
        draws = gp.posterior(x[:5]).rsample(torch.Size([100_000]))
        expected = likelihood.forward(draws, trials=1).mean.mean(0)
        assert_close(gp.predict(x[:5]), expected, atol=0, rtol=0.02)


def test_trials_and_exposure_are_per_row():
    x, test = rand(12, 2), rand(4, 2)
    trials = torch.arange(1, 13).to(x)
    successes = (trials * rand(12)).floor()
    pooled = online_gp(x, successes, likelihood=BinomialLikelihood(), trials=trials)
    repeated = x.repeat_interleave(trials.long(), 0)
    outcomes = torch.cat(
        [torch.arange(n).to(x) < k for n, k in zip(trials, successes, strict=True)]
    )
    assert_moments(
        pooled.posterior(test),
        online_gp(repeated, outcomes, likelihood=BinomialLikelihood(1)).posterior(test),
        2e-3,
    )
    twice = online_gp(x.repeat(2, 1), successes.repeat(2), likelihood=LogPoissonLikelihood())
    once = online_gp(x, 2 * successes, likelihood=LogPoissonLikelihood(), exposure=2)
    assert_moments(once.posterior(test), twice.posterior(test), 2e-3)
    assert pooled.remove(x[:1], successes[:1]).summary()["rows_seen"] == 11


@pytest.mark.parametrize("n", [40, 400])
@pytest.mark.parametrize(
    "kind",
    [likelihoods.PoissonLikelihood, LogPoissonLikelihood, likelihoods.NegativeBinomialLikelihood],
)
def test_extreme_counts(kind, n):
    x = rand(n, 1)
    rate = 1e5 * (1.5 + torch.sin(4 * x[:, 0]))
    huge = OnlineVariationalGP(x, torch.poisson(rate), likelihood=kind()).fit(30)
    assert_close(huge.predict(x)[:, 0], rate, atol=0, rtol=0.02)
    none = OnlineVariationalGP(x, 0 * rate, likelihood=kind()).fit(30)
    before = none.predict(x)
    assert before.max() < 0.1
    least = before[0] if kind is likelihoods.NegativeBinomialLikelihood else 50  # its tail is heavy
    assert least < none.update(x[:1], [100_000]).predict(x[:1]) < 1e5


def test_separable_labels_give_confident_finite_predictions():
    x = rand(300, 1)
    gp = OnlineVariationalGP(x, x[:, 0] > 0.5, likelihood=likelihoods.BernoulliLikelihood()).fit()
    assert_close(gp.predict([0.1, 0.9])[:, 0], x.new_tensor([0, 1]), atol=0.02, rtol=0)
    assert gp.update([0.1], [1]).predict([0.1]) < 0.2


def test_student_t_ignores_outliers_in_raw_units():
    x = rand(300, 2)
    y = 500 + 40 * (signal(x) + 0.05 * randn(300))
    y[::15] += 2000 * randn(20)
    gp = OnlineVariationalGP(x[:150], y[:150], likelihood=likelihoods.StudentTLikelihood()).fit()
    gp.update(x[150:], y[150:]).update(x[:1], [1e9])
    assert (gp.posterior(x).mean[:, 0] - 500 - 40 * signal(x)).abs().mean() < 1.0


@pytest.mark.parametrize(
    ("name", "labels", "keywords"),
    [
        ("Bernoulli", [0, 2], {}),
        ("Poisson", [0, -1], {}),
        ("negative binomial", [0, 1.5], {}),
        ("Beta", [0.5, 1.0], {}),
        ("binomial", [3, 6], {"trials": [3, 5]}),
    ],
)
def test_an_impossible_label_is_named(name, labels, keywords):
    x, y, likelihood = sample(name, 10)
    gp = online_gp(x, y, likelihood=likelihood)
    with pytest.raises(ValueError, match=r"Y to be possible.*row 1 is"):
        gp.update(x[:2], labels, **keywords)
    assert gp.summary()["rows_seen"] == 10


def test_labels_may_be_bool_integer_or_float_and_are_never_standardised():
    x, y, likelihood = sample("Bernoulli", 10)
    first, *others = (
        online_gp(x, v, likelihood=likelihood) for v in (y, y.bool(), y.long().tolist())
    )
    for other in others:
        assert_moments(other.posterior(x), first.posterior(x), 0)
    with pytest.raises(ValueError, match="no outcome transform"):
        OnlineVariationalGP(x, y, likelihood=likelihood, outcome_transform=Standardize(1))


def test_a_search_that_cannot_converge_raises_and_changes_nothing():
    class Unbounded(likelihoods._OneDimensionalLikelihood):
        def forward(self, f, **_):
            return torch.distributions.Normal(0.0, (-f.square()).exp(), validate_args=False)

    gp = online_gp(rand(0, 2), [], likelihood=Unbounded())
    before = copy.deepcopy(gp.state_dict())
    with pytest.raises(SiteError, match="Unbounded"):
        gp.update(rand(1, 2), [0.0])
    assert_close(gp.state_dict(), before, atol=0, rtol=0)


def comparisons(n, k):
    items = rand(n, 2)
    pairs = torch.stack([torch.randperm(n)[:2] for _ in range(k)]).to(items.device)
    noisy = 2 * signal(items)[pairs] + randn(k, 2)
    return items, pairs.gather(1, noisy.argsort(1, descending=True))


def test_laplace_sites_equal_pairwise_gp():
    (items, pairs), test = comparisons(12, 30), rand(4, 2)
    stock = PairwiseGP(items, pairs, covar_module=modules()["covar_module"], jitter=1e-10)
    gp = online_gp(
        items,
        pairs,
        likelihood=PairwiseLikelihood(),
        site_method="laplace",
        covar_module=copy.deepcopy(stock.covar_module),
        mean_module=gpytorch.means.ZeroMean(),
    )
    assert_moments(gp.posterior(test), stock.posterior(test), 2e-3)


def test_streamed_comparisons_support_kg_and_eubo():
    gp = OnlineVariationalGP(
        *comparisons(30, 60), likelihood=PairwiseLikelihood(), inducing_points=24, memory_size=128
    ).fit()
    for _ in range(30):
        gp.update(*comparisons(6, 10))
    test = rand(100, 2)
    assert spearmanr(gp.fit().posterior(test).mean[:, 0].cpu(), signal(test).cpu()).statistic > 0.9
    assert gp.log_predictive(*comparisons(50, 300)).mean() > -0.45
    chances = gp.predict(torch.stack([test[:2], test[:2].flip(0)]))
    assert_close(chances.sum().item(), 1.0)
    ours, X = qOnlineKnowledgeGradient(gp, 4), rand(2, 3 + 4, 2)
    assert_close(ours(X), qKnowledgeGradient(gp, 4, ours.sampler)(X))
    bounds = torch.stack([0 * test[0], 1 + 0 * test[0]])
    eubo = qExpectedUtilityOfBestOption(gp, sampler=SobolQMCNormalSampler(torch.Size([64])))
    assert signal(optimize_acqf(eubo, bounds, 2, 3, 64)[0]).max() > 1.5
    with pytest.raises(ValueError, match=r"two different row numbers below 3, but row 1"):
        gp.update(test[:3], [[0, 1], [2, 3]])


def test_contradictory_comparisons_cancel():
    items = rand(3, 2)
    gp = OnlineVariationalGP(
        items, [[0, 1], [1, 2], [2, 0]] * 40, likelihood=PairwiseLikelihood()
    ).fit()
    assert_close(gp.predict(items[:2]).item(), 0.5, atol=1e-3, rtol=0)


@pytest.mark.parametrize("q", [1, 2])
@pytest.mark.parametrize("name", [None, "binomial"])
def test_level_set_values_equal_simulation(name, q):
    x, y, likelihood = sample(name or "Student-t", 20)
    gp, pool, X = (
        online_gp(x, y, **{"likelihood": likelihood} if name else {}),
        rand(60, 2),
        rand(5, q, 2),
    )

    def doubt(model):
        posterior = model.posterior(pool)
        p = torch.special.ndtr((posterior.mean - 0.5) / posterior.variance.sqrt())
        return (p * (1 - p)).sum((-2, -1))

    fantasies = gp.fantasize(X, SobolQMCNormalSampler(torch.Size([4096])))
    function = LevelSetLookahead(gp, pool, 0.5)
    assert_close(function(X), doubt(gp) - doubt(fantasies).mean(0), atol=3e-3, rtol=0)
    assert_close(function.evaluate_pool()[:4], function(pool[:4, None]))
    assert torch.autograd.gradcheck(function, X.requires_grad_())
