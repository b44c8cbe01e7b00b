"""The tests and the headline timings on one GPU, in under eight minutes.

Needs only torch, gpytorch, botorch, pandas, matplotlib and pytest: `PYTHONPATH=src python -m
benchmarks.gpu --device cuda`.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from botorch.acquisition import qKnowledgeGradient

from gpml_ovc import OnlineVariationalGP, maximize, qOnlineKnowledgeGradient

from .common import median_seconds, options, show, synthetic, timed
from .knowledge_gradient import RESTARTS, D, Q, models, value_and_gradient

ROOT = Path(__file__).parent.parent
TEST_SECONDS = 270


def run_tests(device):
    """One process per file, all at once. Returns a row for each; one that overruns is stopped."""
    # The scripts and the property tests need further packages.
    left_out = ("test_scripts", "test_properties")
    files = [path for path in sorted(ROOT.glob("tests/test_*.py")) if path.stem not in left_out]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--device={device}"]
    settings = {"cwd": ROOT, "env": {**os.environ, "OMP_NUM_THREADS": "1"}, "text": True}
    runs = [subprocess.Popen([*command, f], stdout=subprocess.PIPE, **settings) for f in files]
    deadline, rows = time.monotonic() + TEST_SECONDS, []
    for path, run in zip(files, runs, strict=True):
        try:
            output = run.communicate(timeout=max(deadline - time.monotonic(), 1))[0]
        except subprocess.TimeoutExpired:
            run.kill()
            output = run.communicate()[0] + "\nstopped: out of time"
        passed = run.returncode == 0
        if not passed:
            print(output[-3000:])
        rows.append({"file": path.name, "passed": passed, "result": output.splitlines()[-1]})
    return rows


def kg_against_peer(size, fantasies, args):
    """At this size, or at the largest half of it for which the peer has the memory."""
    exact, _ = models(size, args.device)
    X = torch.rand(RESTARTS, Q + fantasies, D).to(args.device).requires_grad_()
    try:
        ours, peer = (
            median_seconds(value_and_gradient(kind(exact, fantasies), X), 0 if args.quick else 1)
            for kind in (qOnlineKnowledgeGradient, qKnowledgeGradient)
        )
    except torch.OutOfMemoryError:
        pass  # retry below, once the traceback has let go of the peer's tensors
    else:
        return f"KG at M = {size}, times faster than BoTorch's", peer / ours, "at least 20"
    return kg_against_peer(size // 2, fantasies, args)


def decision(size, q, fantasies, restarts, args):
    gp = OnlineVariationalGP(*synthetic(4 * size, D, args.device), inducing_points=size)
    bounds = torch.tensor([[0.0] * D, [1.0] * D], device=args.device)

    def decide():
        return maximize(qOnlineKnowledgeGradient(gp, fantasies), bounds, q, restarts, 4 * restarts)

    title = (
        f"Seconds a KG decision: q = {q}, {fantasies} fantasies, {restarts} restarts, M = {size}"
    )
    return title, median_seconds(decide, 0), "under 1"


def absorption(size, rows, args):
    x, y = (t.float() for t in synthetic(rows, D, args.device))
    gp = OnlineVariationalGP(x[: 4 * size], y[: 4 * size], inducing_points=size)
    rate = rows / median_seconds(lambda: gp.update(x, y), 0) / 1e6
    return f"Million float32 rows absorbed a second, M = {size}", rate, "at least 10"


def replay(size, fantasies, args):
    """What a CUDA graph of one KG evaluation could save: the share of it that the GPU is idle."""
    _, sparse = models(size, args.device)
    X = torch.rand(RESTARTS, Q + fantasies, D).to(args.device).requires_grad_()
    step = value_and_gradient(qOnlineKnowledgeGradient(sparse, fantasies), X)
    seconds = median_seconds(step, 0 if args.quick else 1)
    with torch.profiler.profile() as profile:
        timed(step)
    on_device = (e for e in profile.events() if e.device_type.name == args.device.type.upper())
    busy = sum(e.self_device_time_total if X.is_cuda else e.self_cpu_time_total for e in on_device)
    return f"Share of a KG evaluation spent in kernels, M = {size}", busy / 1e6 / seconds, ""


def main():
    args = options(__doc__)
    if args.device.type == "cuda":
        print(torch.cuda.get_device_name(args.device), "with torch", torch.__version__)
    tests = [] if args.quick else run_tests(args.device)
    if args.quick:
        rows = [
            kg_against_peer(16, 4, args),
            decision(16, 2, 4, 2, args),
            absorption(16, 999, args),
        ]
    else:
        rows = [
            kg_against_peer(1024, 64, args),
            decision(2048, 8, 256, 64, args),
            absorption(512, 10**7, args),
        ]
        show("Tests", tests)
    rows.append(replay(*((16, 4) if args.quick else (1024, 64)), args))
    show("Timings", [dict(zip(("work", "measured", "aim"), row, strict=True)) for row in rows])
    if not all(row["passed"] for row in tests):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
