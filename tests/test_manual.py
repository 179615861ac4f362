"""The examples in docs/, which go on from the README's ``parts``."""

import re
import shlex

import pytest

import distrain
from distrain import cli
from distrain.sweeps.run import for_each
from tests.scripts import ROOT, run_python
from tests.sharding.parts import needs_fsdp

PAGES = sorted((ROOT / "docs").glob("*.md"))
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)


def with_python(page):
    is_slow = page.stem in ("clusters", "recipes", "sharding", "sweeps", "tuning")
    marks = [pytest.mark.slow] * is_slow + [needs_fsdp] * (page.stem == "sharding")
    return pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", [with_python(p) for p in PAGES if blocks(p, "python")])
def test_a_pages_python_runs(cluster, tmp_path, monkeypatch, request, page):
    monkeypatch.chdir(tmp_path)
    names = {name: getattr(distrain, name) for name in distrain.__all__}
    exec(blocks(ROOT / "README.md", "python")[0].partition("\nwith ")[0], names)
    parts = names["parts"] = names["parts"] | {"num_workers": 1}
    with distrain.TorchTrainer(**parts) as names["trainer"]:
        for block in blocks(page, "python"):
            if PRETRAINED in block:  # the tests download nothing
                block = block.replace(PRETRAINED, request.getfixturevalue("tiny_bert"))
            if "import hydra" in block:  # a script of its own
                (tmp_path / "parts.py").write_text(blocks(ROOT / "docs/start.md", "python")[0])
                (tmp_path / "train.py").write_text(block)
                command = re.search(r"`python (train.py [^`]*)`", page.read_text())[1]
                assert "epoch 2" in run_python(*command.split(), cwd=tmp_path)
            else:
                exec(block, names)
    if "Watched" in names:
        with distrain.TorchTrainer(**parts, training_operator_cls=names["Watched"]) as trainer:
            trainer.fit(1, run_dir="watched")
        assert "weight_norm" in (tmp_path / "watched/scalars.jsonl").read_text()


@pytest.mark.slow
def test_getting_started_ends_at_a_good_model(cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/start.md"
    (tmp_path / "parts.py").write_text(blocks(page, "python")[0])
    (tmp_path / "sweep.yaml").write_text(blocks(page, "yaml")[0])
    for line in blocks(page, "sh")[1].splitlines():
        flags = ["--seed", "0", "--max-concurrent", "1"] if " tune " in line else []
        assert cli.main(shlex.split(line)[1:] + flags) == 0
    assert float(re.search(r'"val_accuracy": ([\d.]+)', capsys.readouterr().out)[1]) > 0.9


def test_the_example_sweep_files_read(tmp_path):
    sizes = []
    for block in blocks(ROOT / "docs/sweeps.md", "yaml"):
        (tmp_path / "sweep.yaml").write_text(block)
        sizes.append([len(spec.space) for spec in for_each.load(tmp_path / "sweep.yaml", {})])
    assert sizes == [[2], [5], [1], [1] * 6]


def test_the_readmes_pbt_takes_fifteen_lines_at_most():
    assert len(blocks(ROOT / "README.md", "python")[1].splitlines()) <= 15


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *PAGES], ids=lambda page: page.stem)
def test_each_link_has_its_target(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"
