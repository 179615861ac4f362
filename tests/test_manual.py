"""The examples of the README, and those in docs/, which go on from the ``parts.py`` of start.md."""

import json
import re
import shlex

import pytest
import torch

import distrain
from distrain import cli
from distrain.sweeps.run import for_each
from tests.scripts import ROOT, run_python
from tests.sharding.parts import needs_fsdp

PAGES = sorted((ROOT / "docs").glob("*.md"))
STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": "tiny_bert",
    "distilbert/distilgpt2": "tiny_gpt",
}


@pytest.fixture
def tiny_gpt(tmp_path):
    """Its tokenizer knows the words of the recipe."""
    import tokenizers
    import transformers

    words = "<end> ? The play film book song was great very fine dull far too long . Verdict :"
    vocabulary = {word: index for index, word in enumerate([*words.split(), "good", "bad"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    folder = tmp_path / "tiny gpt"
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(folder)
    shape = transformers.GPT2Config(
        vocab_size=len(vocabulary),
        n_embd=64,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.1,  # so that the frozen head can give confident answers
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(shape).save_pretrained(folder)
    return str(folder)


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def with_python(page):
    is_slow = page.stem in ("clusters", "recipes", "sharding", "sweeps", "tuning")
    marks = [pytest.mark.slow] * is_slow + [needs_fsdp] * (page.stem == "sharding")
    return pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", [with_python(p) for p in PAGES if blocks(p, "python")])
def test_a_pages_python_runs(cluster, tmp_path, monkeypatch, request, page):
    monkeypatch.chdir(tmp_path)
    names = {name: getattr(distrain, name) for name in distrain.__all__}
    exec(blocks(ROOT / "docs/start.md", "python")[0], names)
    parts = names["parts"] = names["parts"] | {"num_workers": 1}
    with distrain.TorchTrainer(**parts) as names["trainer"]:
        for block in blocks(page, "python"):
            for pretrained, fixture in STAND_INS.items():
                if pretrained in block:  # the tests download nothing
                    block = block.replace(pretrained, request.getfixturevalue(fixture))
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
    if page.stem == "recipes":
        assert_the_language_model_has_learnt(names)
        assert_the_small_recipes_did_their_jobs(names)


def assert_the_language_model_has_learnt(names):
    from peft import AutoPeftModelForCausalLM

    exported = AutoPeftModelForCausalLM.from_pretrained("runs/gpt/adapter")
    [batch] = names["make_prompts"]({})[1]
    perplexity = names["rows"][-1]["val_perplexity"]
    assert exported(**batch).loss.exp().item() == pytest.approx(perplexity, rel=1e-4)
    assert perplexity < 2 < names["before"]["val_perplexity"]
    assert (names["before"]["val_exact_match"], names["after"]["val_exact_match"]) == (0, 1)


def assert_the_small_recipes_did_their_jobs(names):
    torch.manual_seed(names["parts"]["seed"])
    initial, head_only = names["parts"]["model_creator"]({}), names["head_only"]
    assert torch.equal(head_only[0].weight, initial[0].weight)
    assert not torch.equal(head_only[-1].weight, initial[-1].weight)
    assert not torch.equal(names["unfrozen"][0].weight, initial[0].weight)

    assert len(names["scores"]) == 5
    assert 0.85 < min(names["scores"]) < max(names["scores"])

    assert list(names["branches"]) == [10, 40]
    for steps, row in names["branches"].items():
        with names["decaying"](steps) as unbroken:
            assert row["val_loss"] == unbroken.fit(max_steps=100 + steps)[-1]["val_loss"]
        assert row["lr"] == pytest.approx(0.01 / steps)

    assert not names["findings"].not_run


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


@pytest.mark.slow
def test_the_readmes_job_learns_and_resumes_outside_the_checkout(tmp_path, tiny_gpt):
    from peft import AutoPeftModelForCausalLM

    job = blocks(ROOT / "README.md", "python")[0].replace("distilbert/distilgpt2", tiny_gpt)
    (tmp_path / "job.py").write_text(job)
    run_python("job.py", cwd=tmp_path)
    logged = (tmp_path / "runs/gpt/metrics.jsonl").read_text()
    rows = list(map(json.loads, logged.splitlines()))
    assert [row["global_step"] for row in rows] == [10, 20, 30]
    assert rows[-1]["val_perplexity"] < rows[0]["val_perplexity"]
    exported = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "runs/gpt/adapter")
    assert all(weight.any() for name, weight in exported.named_parameters() if "lora_B" in name)

    run_python("job.py", cwd=tmp_path)
    assert (tmp_path / "runs/gpt/metrics.jsonl").read_text() == logged  # with the same timings


@pytest.mark.slow
def test_the_first_script_and_the_readmes_pbt_print_little_outside_the_checkout(tmp_path):
    first, pbt = (
        blocks(ROOT / "docs/start.md", "python")[0],
        blocks(ROOT / "README.md", "python")[1],
    )
    (tmp_path / "example.py").write_text(first + pbt)
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    output = run_python("example.py", cwd=tmp_path, with_stderr=True, HOME=str(tmp_path), **private)
    for name in ("runs/script/last.pt", "runs/pbt/report.html"):
        assert name in output and (tmp_path / name).exists()
    assert float(re.search(r"Best val_accuracy \(max\): ([\d.]+)", output)[1]) > 0.9
    assert len(output.splitlines()) < 40, output


def test_the_readmes_pbt_takes_fifteen_lines_at_most():
    assert len(blocks(ROOT / "README.md", "python")[1].splitlines()) <= 15


def test_the_example_sweep_files_read(tmp_path):
    sizes = []
    for block in blocks(ROOT / "docs/sweeps.md", "yaml"):
        (tmp_path / "sweep.yaml").write_text(block)
        sizes.append([len(spec.space) for spec in for_each.load(tmp_path / "sweep.yaml", {})])
    assert sizes == [[2], [5], [1], [1] * 6]


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")], ids=name_of)
def test_each_link_has_its_target(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"
