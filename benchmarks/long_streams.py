"""Streams with default settings: UCI tables from empty, Mauna Loa, and very many rows."""

import copy
import resource

import pandas as pd
import torch

from gpml_ovc import OnlineVariationalGP

from .common import UCI_TABLES, now, options, read_csv, show, synthetic, timed, uci


def stream_with_refits(x, y, **settings):
    """Batches of 64 into an empty model, with `fit` whenever the row count doubles."""
    gp, due = OnlineVariationalGP(x[:0], y[:0], **settings), 64
    for start in range(0, len(x), 64):
        gp.update(x[start : start + 64], y[start : start + 64])
        if start + 64 >= due:
            gp, due = gp.fit(progress=False), 2 * due
    return gp


def tables(args):
    rows = []
    for name in args.tables[: 1 if args.quick else None]:
        table = uci(args, name, 10_000)
        order = table.x[:, 0].argsort()
        streams = {
            "shuffled": stream_with_refits(table.x, table.y),
            "sorted": stream_with_refits(table.x[order], table.y[order]),
        }
        batches = {}
        for kind, gp in streams.items():
            if (size := len(gp.inducing_points)) not in batches:
                batch = OnlineVariationalGP(table.x, table.y, inducing_points=size).fit(
                    progress=False
                )
                batches[size] = table.score_model(batch)[0]
            rmse = table.score_model(gp)[0]
            rows.append(
                {
                    "table": name,
                    "order": kind,
                    "M": size,
                    "RMSE": rmse,
                    "batch": batches[size],
                    "excess, %": 100 * (rmse / batches[size] - 1),
                }
            )
    show("From empty, against a batch fit of the same size", rows)


def mauna_loa(args):
    """Predict each day's reading before absorbing it, with `fit` whenever the row count doubles."""
    if args.quick:
        t, y = 86_400 * torch.arange(150.0), 315 + 0.3 * torch.randn(150).cumsum(0)
    else:
        frame = read_csv(args, "co2/mauna_loa_daily")
        seconds = (pd.to_datetime(frame.date) - pd.Timestamp(0)).dt.total_seconds()
        t, y = torch.tensor(seconds.to_numpy()), torch.tensor(frame.co2_ppm.to_numpy())
    t, y = t.to(args.device), y.to(args.device)
    gp, predictions = OnlineVariationalGP(t[:1], y[:1]), []
    for i in range(1, len(t)):
        posterior = gp.posterior(t[i], observation_noise=True)
        predictions.append((posterior.mean.item(), posterior.variance.item()))
        gp.update(t[i], y[i])
        if i & (i + 1) == 0:
            gp.fit(progress=False)
    mean, variance = y.new_tensor(predictions).mT
    errors, naive, rows = mean - y[1:], y.diff(), []
    for name, part in (("all", slice(None)), ("last tenth", slice(-len(t) // 10, None))):
        ratio = (errors[part].square().mean() / naive[part].square().mean()).sqrt()
        cover = (errors[part].square() < 1.645**2 * variance[part]).double().mean()
        rows.append({"days": name, "RMSE over repeating": ratio.item(), "90% cover": cover.item()})
    show(f"Mauna Loa, one step ahead; the cap binds: {gp.summary()['cap_binds']}", rows)


def megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def pinned(size, device, dtype=torch.float64):
    x, y = (tensor.to(dtype) for tensor in synthetic(2 * size, 4, device))
    return OnlineVariationalGP(x, y, inducing_points=x[:size], move_inducing_points=False).reset()


def single_rows(args):
    rows, count, size = [], 300 if args.quick else args.single_rows, 16 if args.quick else 128
    for dtype in (torch.float64, torch.float32):
        gp, window, marks = pinned(size, args.device, dtype), min(1000, count // 3), {}
        batch, (x, y) = copy.deepcopy(gp), (t.to(dtype) for t in synthetic(count, 4, args.device))
        for i in range(count):
            if i in (0, window, 10 * window, count - window):
                marks[i] = now(), megabytes()
            gp.update(x[i], y[i])
        last, peak = now() - marks[count - window][0], megabytes()
        ours, expected = (model.posterior(x[:200]) for model in (gp, batch.update(x, y)))
        rows.append(
            {
                "dtype": str(dtype),
                "first, ms": 1e3 * (marks[window][0] - marks[0][0]) / window,
                "last, ms": 1e3 * last / window,
                "growth, MB": peak - marks.get(10 * window, marks[window])[1],
                "mean error": (ours.mean - expected.mean).abs().max().item(),
                "variance error": (ours.variance - expected.variance).abs().max().item(),
            }
        )
    show(f"{count:,} single-row updates, M = {size}", rows)


def many_rows(args):
    size, rows, batches = (16, 3000, 2) if args.quick else (256, 100_000, 100)
    x, y = synthetic(rows, 4, args.device)
    gp = OnlineVariationalGP(x[:1000], y[:1000], inducing_points=size)
    scale = 5**0.5 / gp.covar_module.base_kernel.lengthscale.detach()
    z, c, C = gp.inducing_points * scale, x.new_zeros(size, 1), x.new_zeros(size, size)

    def bare():
        for inputs, targets in zip(x.split(2048), y.split(2048), strict=True):
            r = torch.cdist(inputs * scale, z)
            k = (1 + r + r * r / 3) * torch.exp(-r)
            c.addmm_(k.mT, targets)
            C.addmm_(k.mT, k)

    floor = min(timed(bare)[0] for _ in range(5))
    seconds = (
        timed(lambda: gp.update_from(((x, y) for _ in range(batches)), progress=False))[0] / batches
    )
    row = {"rows a second": rows / seconds, "bare": rows / floor, "share of bare": floor / seconds}
    show(
        f"{rows * batches:,} rows in batches, M = {size}",
        [{**row, "process peak, MB": megabytes()}],
    )


def main():
    parts = {"batches": many_rows, "rows": single_rows, "co2": mauna_loa, "tables": tables}
    args = options(
        __doc__,
        parts=(tuple(parts), "which to run"),
        tables=(UCI_TABLES, "which"),
        single_rows=(10**6, "how many"),
    )
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
