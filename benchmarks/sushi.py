"""Five-shot rating prediction on the sushi data (Kamishima, 2003), which may not be redistributed.

Download sushi3-2016.zip from kamishima.net/sushi, and pass the unpacked folder as --data.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from gpml_ovc import GPML, Tasks

from .common import options, show
from .few_shot import METHODS

FEATURES = ["style", "major group", "minor group", "heaviness", "eaten", "price", "sold"]


def read_ratings(folder):
    """One row per rating: the user, the sushi's features, and the score from 0 to 4."""
    items = pd.read_csv(folder / "sushi3.idata", sep="\t", names=["id", "name", *FEATURES])
    items["minor group"] = items["minor group"].astype(str).astype("category")
    scores = np.loadtxt(folder / "sushi3b.5000.10.score", ndmin=2)
    users, kinds = np.nonzero(scores >= 0)
    rated = items.set_index("id").loc[kinds, FEATURES].reset_index(drop=True)
    return rated.assign(user=users, score=scores[users, kinds])


def write_made_up_files(folder, users=30, kinds=20):
    random = np.random.default_rng(0)
    lines = [
        f"{i}\tkind_{i}\t{i % 2}\t0\t{i % 3}\t{i / 9}\t1.5\t{2 + i / 7}\t0.4" for i in range(kinds)
    ]
    (folder / "sushi3.idata").write_text("\n".join(lines), encoding="utf-8")
    scores = random.integers(5, size=(users, kinds))
    scores[random.random(scores.shape).argsort(1) >= 10] = -1
    np.savetxt(folder / "sushi3b.5000.10.score", scores, fmt="%d")


def main():
    args = options(__doc__, seconds=(60.0, "the training time of each method"))
    with tempfile.TemporaryDirectory() as scratch:
        if args.quick:
            write_made_up_files(folder := Path(scratch))
        elif (folder := args.data) is None:
            raise SystemExit(__doc__)
        ratings = read_ratings(folder).sample(frac=1, random_state=0)
    tasks = Tasks.from_frame(ratings, task="user", x=FEATURES, y="score").to(args.device)
    split = len(tasks) * 4 // 5
    x, y = (torch.stack(part) for part in zip(*tasks[split:], strict=True))
    rows = []
    for name, settings in METHODS.items():
        steps = 3 if args.quick else 10**6
        learner = GPML(**settings).fit(tasks[:split], 5, steps=steps, max_seconds=args.seconds)
        mean = learner.predict(x[:, :5], y[:, :5], x[:, 5:]).mean
        rows.append({"method": name, "MAE": (mean - y[:, 5:, 0]).abs().mean().item()})
    show("A fifth of the users, held out", rows)


if __name__ == "__main__":
    main()
