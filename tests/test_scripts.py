"""The examples, the benchmarks' quick modes and the code in the docs all run."""

import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import gpml_ovc
from benchmarks import sushi

from .cases import data

ROOT = Path(__file__).parent.parent
BENCHMARKS = [p.stem for p in sorted(ROOT.glob("benchmarks/*.py")) if "__main__" in p.read_text()]
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()
]


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.filterwarnings("ignore")  # the peers warn
@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark(name, monkeypatch, capsys, device, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--device", str(device)])
    runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    assert re.search(r"\d\.\d", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation(page, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float32)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL))
    (tmp_path / "page.py").write_text(code)
    runpy.run_path("page.py")
    assert not re.search(r"\b(nan|inf)\b", capsys.readouterr().out, flags=re.IGNORECASE)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: gpml_ovc\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(gpml_ovc.__all__) <= set(listed)


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/(\w+\.md)", (ROOT / "README.md").read_text())
    assert set(linked) == {page.name for page in ROOT.glob("docs/*.md")}


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/test_*.py"))
    examples = [path.name for path in ROOT.glob("examples/[!_]*.py")]
    assert [name for name in examples if f'"{name}"' not in tests] == []


def test_the_demo_approaches_the_optimum(monkeypatch, capsys):
    torch.set_default_dtype(torch.float32)  # as under `make demo`; it changes the random draws
    run_example(monkeypatch, "demo.py")
    assert float(re.findall(r"worth (\S+)", capsys.readouterr().out)[-1]) > 3.7


@pytest.fixture
def table():
    x, y = (t.cpu() for t in data(200))
    return pd.DataFrame({"heat": 500 * x[:, 0], "time": x[:, 1], "site": "a", "loss": -y})


def test_the_csv_example_chooses_among_blank_rows(table, tmp_path, monkeypatch, capsys):
    table.loc[200] = [130, 1.0, "a", torch.nan]  # the optimum
    table.loc[201] = [400, 0.0, "a", torch.nan]
    table.to_csv(path := tmp_path / "runs.csv", index=False)
    options = ["--target", "loss", "--minimise", "--where", "site=a", "--choose", 1]
    run_example(monkeypatch, "stream_csv.py", path, *options)
    output = capsys.readouterr().out
    assert float(re.search(r"more: test RMSE ([\d.]+)", output)[1]) < 0.27
    assert output.splitlines()[-1].startswith("201")


def test_the_csv_example_names_a_bad_cell(table, tmp_path, monkeypatch):
    table.to_csv(path := tmp_path / "runs.csv", index=False)
    with pytest.raises(SystemExit, match="column 'site', but row 1 has 'a'"):
        run_example(monkeypatch, "stream_csv.py", path, "--target", "loss")


def test_the_few_shot_example_draws_its_picture(monkeypatch, tmp_path, capsys):
    run_example(monkeypatch, "few_shot.py", tmp_path / "picture.png")
    assert "reading: 6" in capsys.readouterr().out
    assert (tmp_path / "picture.png").stat().st_size > 20_000


def test_the_overview_predicts_its_new_task(monkeypatch, tmp_path, capsys):
    run_example(monkeypatch, "overview.py", tmp_path / "picture.png")
    assert float(re.search(r"RMSE ([\d.]+)", capsys.readouterr().out)[1]) < 0.25
    assert (tmp_path / "picture.png").stat().st_size > 20_000


def test_the_sushi_reader_pairs_each_rating_with_its_sushi(tmp_path):
    sushi.write_made_up_files(tmp_path, users=1, kinds=3)
    (tmp_path / "sushi3b.5000.10.score").write_text("-1 4 0\n2 -1 -1\n")
    ratings = sushi.read_ratings(tmp_path)[["user", "minor group", "score"]]
    assert ratings.to_numpy().tolist() == [[0, "1", 4], [0, "2", 0], [1, "0", 2]]


@pytest.mark.filterwarnings("ignore")  # BoTorch's optimiser, on so few iterations
def test_the_lab_campaign_improves_across_restarts(monkeypatch, tmp_path, capsys):
    for _ in range(3):
        run_example(monkeypatch, "lab_campaign.py", tmp_path / "campaign.pt")
    found = re.findall(r"Ni; true yield ([\d.]+)%, impurity ([\d.]+)%", capsys.readouterr().out)
    assert float(found[-1][0]) > 65
    assert float(found[-1][1]) < 2.2


def test_the_volatility_example_learns_from_new_returns(monkeypatch, capsys):
    run_example(monkeypatch, "volatility.py")
    before, after = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert after < before
