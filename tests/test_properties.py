"""Random sequences of operations against a dense reference, on awkward data in awkward units."""

import copy
import io
import pickle

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gpml_ovc import OnlineVariationalGP

from . import reference
from .cases import rand, randn, signal

OPERATIONS = ["update"] * 3 + [
    "remove",
    "fit",
    "condition",
    "merge",
    "save",
    "copy",
    "pickle",
    "cast",
]


def draw_rows(count, shape, noise, previous):
    x = rand(count, 2)
    if shape in ("repeated", "nearly repeated") and len(previous):
        x = previous[torch.randint(len(previous), (count,))] + 1e-9 * x * (shape != "repeated")
    if shape == "constant column":
        x[:, 1] = 0.5
    return x, 1 + 0 * x[:, 0] if shape == "constant target" else signal(x) + noise**0.5 * randn(
        count
    )


def dense(gp, x, y, noise, test, is_sparse):
    """The reference under the model's present hyperparameters, in the model's units."""
    level, scale = gp.outcome_transform.means.item(), gp.outcome_transform.stdvs.item()
    parts, data = (
        (gp.covar_module, gp.mean_module),
        (x, (y - level) / scale, noise / scale**2, test),
    )
    mean, covariance = (
        reference.sgpr(*parts, gp.inducing_points, *data)
        if is_sparse
        else reference.exact_gp(*parts, *data)
    )
    return (
        level + scale * mean,
        scale**2 * covariance.diagonal(),
        scale * gp.covar_module.outputscale.sqrt(),
    )


@settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    operations=st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(1, 12)), max_size=8),
    shape=st.sampled_from(
        ["plain", "repeated", "nearly repeated", "constant column", "constant target"]
    ),
    noise=st.sampled_from([1e-8, 1e-4, 1e-1, 1e4]),
    stretch=st.sampled_from([1e-6, 1.0, 1e9]),
    scale=st.sampled_from([1e-6, 1.0, 1e9]),
    is_sparse=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_any_sequence_matches_the_dense_posterior(
    operations, shape, noise, stretch, scale, is_sparse, seed
):
    torch.manual_seed(seed)
    x, y = draw_rows(6, shape, noise, [])
    z, test, variance = rand(5, 2), rand(4, 2), noise * scale**2
    options = {"inducing_points": stretch * z, "move_inducing_points": False} if is_sparse else {}
    gp = OnlineVariationalGP(stretch * x, scale * y, variance, **options)
    for operation, count in operations:
        if operation in ("update", "condition", "merge"):
            new_x, new_y = draw_rows(count, shape, noise, x)
            x, y, rows = (
                torch.cat([x, new_x]),
                torch.cat([y, new_y]),
                (stretch * new_x, scale * new_y),
            )
            if operation == "update":
                gp.update(*rows, variance)
            elif operation == "merge":
                gp.merge(OnlineVariationalGP(*rows, variance))
            else:  # a change in place then makes the rows part of the stream
                gp = gp.condition_on_observations(*rows).merge(
                    OnlineVariationalGP(x[:0], y[:0], variance)
                )
        elif operation == "remove" and len(x) > 2:
            kept = torch.arange(len(x), device=x.device) != count % len(x)
            gp.remove(stretch * x[~kept], scale * y[~kept])
            x, y = x[kept], y[kept]
        elif operation == "fit":
            gp.fit(3)
        elif operation == "save":
            file, fresh = io.BytesIO(), OnlineVariationalGP(x[:0], y[:0])
            torch.save(gp.state_dict(), file)
            fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            gp = fresh
        elif operation in ("copy", "pickle"):
            gp = copy.deepcopy(gp) if operation == "copy" else pickle.loads(pickle.dumps(gp))
        elif operation == "cast":
            gp = gp.float().double()

    posterior = gp.posterior(stretch * test)
    mean, spread, deviation = dense(gp, stretch * x, scale * y, variance, stretch * test, is_sparse)
    tolerance = (1e-3 if noise == 1e-8 else 1e-5) * max(
        deviation.item(), (mean - scale).abs().max().item()
    )
    assert gp.summary()["rows_seen"] == len(x)
    assert_close(posterior.mean[:, 0], mean, atol=tolerance, rtol=1e-6)
    assert_close(posterior.variance[:, 0], spread, atol=tolerance * deviation.item(), rtol=0)
