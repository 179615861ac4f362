import json
import re

import pytest
from ray import tune

from distrain import ArgumentError, cli
from distrain.sweeps.spec import documents, space
from distrain.sweeps.spec import file as spec

CLEAN = """\
space:
  TRAIN.LR: {sample_fn: loguniform, low: 1e-4, high: 1e-1}
  dropout: {sample_fn: choice, opts: [0.0, 0.2]}
  width: [64, 128]
trainer: {num_workers: 2, precision: fp16}
scheduler: pbt
metric: val_loss
mode: min
samples: 8
epochs: 20
"""


def facts(loaded):
    return vars(loaded) | {"file": None, "space": space.describe(loaded.space)}


def test_the_file_format(write_sweep):
    loaded = spec.load(write_sweep(CLEAN), {})
    assert loaded.config == {"TRAIN": {"LR": 0.01, "DECAY": 0.00001}}
    drawn = space.draw(loaded.space, loaded.config, loaded.samples, seed=1)
    assert [config["width"] for config in drawn] == [64, 128] * 8
    assert {config["dropout"] for config in drawn} == {0.0, 0.2}
    rates = {config["TRAIN"]["LR"] for config in drawn}
    assert len(rates) == 16 and 1e-4 <= min(rates) < 1e-2 < max(rates) <= 1e-1
    assert drawn == space.draw(loaded.space, loaded.config, loaded.samples, seed=1)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: re.sub(
            r"\b(pbt|min|loguniform|fp16)\b", lambda m: m[0].upper(), text
        ).encode(),
        lambda text: text.replace("1e-4", '"1e-4"').replace("1e-1", ".1").encode(),
        lambda text: text.replace("low", "lower").replace("opts", "categories").encode(),
        lambda text: text.replace("TRAIN.LR: ", "TRAIN:\n    LR: ").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write_sweep, save):
    path = write_sweep(CLEAN)
    clean = facts(spec.load(path, {}))
    path.write_bytes(save(path.read_text()))
    assert facts(spec.load(path, {})) == clean


def test_config_and_space_may_be_files_beside_the_sweep(write_sweep):
    write_sweep(json.dumps({"lr": 1e-5, "no": [1]}, indent="\t"), "base.JSON", head="\ufeff")
    write_sweep("lr: {low: 0, high: 1}", "the space.yml", head="")
    path = write_sweep("config: base.JSON\nspace: the space.yml", head="creators: my_parts.py\n")
    loaded = spec.load(path, {})
    assert loaded.config == {"lr": 1e-5, "no": [1]} and list(loaded.space) == [("lr",)]


def test_merge_keys_may_be_overridden_and_words_stay_keys(write_sweep):
    path = write_sweep("a: &a {x: 1, on: 2026-01-02}\nb: {<<: *a, x: 2}\nc: {<<: *a}", head="")
    assert documents.read(path)["b"] == {"x": 2, "on": "2026-01-02"}


def test_flags_are_laid_over_the_file(write_sweep):
    settings = [("TRAIN.LR", 0.5), ("epochs", 3), ("trainer.num_workers", 1), ("config.mode", "a")]
    changes = {"space": {"width": "randint(1, 9)", "act": "choice(relu, tanh)"}, "samples": 2}
    loaded = spec.load(write_sweep(CLEAN), changes, settings)
    assert loaded.config == {"TRAIN": {"LR": 0.5, "DECAY": 1e-5}, "mode": "a"}
    assert (loaded.epochs, loaded.samples, loaded.trainer["num_workers"]) == (3, 2, 1)
    assert list(loaded.space) == [("dropout",), ("width",), ("act",)]
    assert loaded.space["act",].categories == ["relu", "tanh"]


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-4", 1e-4), ("-3", -3), ("[1, 2e1]", [1, 20.0]), ("true", True), ("a: b", "a: b")]
    + [(text, text) for text in ("./my data", "#1", "010", "*x", "-", "__import__('os')")],
)
def test_values_on_the_command_line(text, value):
    assert repr(documents.parse_value(text)) == repr(value)


@pytest.mark.parametrize(
    ("name", "meant"), [("epoch", "epochs"), ("num_workers", "trainer.num_workers")]
)
def test_a_misspelt_setting_is_refused(write_sweep, name, meant):
    with pytest.raises(ArgumentError, match=f"Did you mean `{meant}`"):
        spec.load(write_sweep(), {}, [(name, 1)])


def test_a_space_from_python_may_depend_on_other_values():
    entries = {"a": tune.randint(1, 9), "b": tune.sample_from(lambda c: c["a"] * c["base"])}
    drawn = space.draw(space.parse(entries, {"base": 10}), {"base": 10}, 5, seed=0)
    assert all(config == {"a": config["a"], "b": config["a"] * 10} for config in drawn)


RANGE = "space: {x: {low: 0, high: 1}}\n"
BOMB = "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sampels: 3", "no key `sampels`. Did you mean `samples`"),
        ("epochs: 1\nepochs: 2", "line 5: `epochs` is given twice"),
        ("epochs: 0", "epochs must be an integer"),
        ("mode: minimum", "mode: `minimum` is not one of min, max. Did you mean `min`"),
        ("metric: bleu", "mode: say whether `bleu`"),
        ("scheduler: ahsa", "scheduler: .*Did you mean `asha`"),
        ("scheduler: {name: asha, grace: 1}", "scheduler: .*Did you mean `grace_period`"),
        ("scheduler: {name: asha, grace_period: 99}", "scheduler: grace_period must be at most"),
        ("scheduler: {name: pbt, quantile_fraction: 2}", "quantile_fraction: expected a number"),
        ("scheduler: pbt", "scheduler: pbt needs two trials"),
        ("scheduler: pbt\nspace: {width: [1, 2]}", "nothing to mutate"),
        ("scheduler: {name: median, min_time_slise: 1}", "Did you mean `min_time_slice`"),
        ("scheduler: {name: median, mode: min}", "scheduler: it takes its mode from the sweep"),
        ("scheduler: {name: asha, time_attr: progress}", "grace_period has no default"),
        ("scheduler: {name: pbt, perturbation_interval: atuo}", "Did you mean `auto`"),
        ("step: 3", "no key `step`. Did you mean `steps`"),
        ("steps: 3\nepochs: 3", "steps takes the place of epochs"),
        ("validate_every: 3", "give steps in place of epochs"),
        ("steps: 1e6\nvalidate_every: 1", "validate_every: .*10,000 times at most"),
        ("searcher: optna", "searcher: .*Did you mean `optuna`"),
        ("searcher: optuna", "searcher: optuna has nothing to search"),
        ("searcher: optuna\nspace: {x: [1, 2]}", "searcher: .*a grid, which `x` is"),
        ("searcher: optuna\nspace: {x: 'randn(0, 1)'}", "searcher: x: .*does not support"),
        (f"searcher: optuna\n{RANGE}scheduler: pbt\nsamples: 2", "would learn nothing"),
        (RANGE + "searcher: {name: optuna, sampler: {n_startup: 1}}", "mean `n_startup_trials`"),
        (RANGE + "searcher: {name: optuna, points_to_evaluate: [{x: 2}]}", "outside the space"),
        ("for_each: {data: a}", "for_each: data: expected a list"),
        ("for_each: {data: [a, A]}", "for_each: two of its values are the same"),
        ("for_each: {TRAIN.lr: [1]}", "for_each: TRAIN.lr: .*Did you mean `TRAIN.LR`"),
        (RANGE + "for_each: {x: [1]}", "for_each: `x` is in the space too"),
        (f"for_each: {{x: {list(range(101))}}}", "for_each: .*100 sweeps"),
        ("columns: {a: 1}", "columns: expected a list of names"),
        (f"columns: {list('abcdefghijklm')}", "columns: there may be 12 at most"),
        ("loggers: [mlfow]", "loggers: .*Did you mean `mlflow`"),
        ("loggers: {mlflow: {experimnt: a}}", "loggers: mlflow: .*Did you mean `experiment`"),
        ("trainer: {num_worker: 2}", "trainer: .*Did you mean `num_workers`"),
        ("trainer: {num_workers: 0}", "trainer: num_workers must be"),
        ("trainer: {num_workers: [1, 2]}", "must be one number"),
        ("trainer: {launcher: Local}", 'trainer: .*launcher cannot be "local"'),
        ("space: {lr: {low: 1, high: 0.1}}", "space: lr: low, 1, must be below high, 0.1"),
        ("space: {lr: {low: 0, hihg: 1}}", "space: lr: .*Did you mean `high`"),
        ("space: {lr: {low: x, high: 1}}", "low must be a number"),
        ("space: {lr: {sample_fn: logunifrom}}", "Did you mean `loguniform`"),
        ("space: {lr: 'loguniform(0, 1)'}", "low must be above 0"),
        ("space: {lr: 'eval(1)'}", "`eval` is not one of"),
        ("space: {lr: {opt: [1, 2]}}", "Did you mean `opts`"),
        ("space: {'*batch_size': 'uniform(8, 64)'}", "space: .*must be an integer"),
        ("space: {lr: 0.1}", "A constant belongs in config"),
        ("space: {lr: []}", "one value or more"),
        ("space: {TRIAN.LR: [1]}", "Did you mean `TRAIN`"),
        ("space: {TRAIN.lr: [1]}", "Did you mean `TRAIN.LR`"),
        ("space: {TRAIN.LR.x: [1]}", "has no keys"),
        ("space: {TRAIN.LR: [1], TRAIN: {LR: [2]}}", "given twice"),
        ("space: sweep.yml", "space: .*sweep.yml does not exist. Did you mean `sweep.yaml`"),
        ("space:\n  *batch_size: [1]", "in quotes"),
        ("space:\n\tlr: [1]", "not tabs"),
        ("space: !!python/object/apply:os.getcwd []", "line 4"),
        ("space: &a [*a]", "lies inside"),
        ("  OTHER: {rate:\xa00.1}", "line 4 has a no-break space"),
        ("```", "line 4: .*code fence"),
        pytest.param("a0: &a0 1\n" + BOMB, "more than 100,000 values", id="aliases"),
        pytest.param("space: " + "[" * 100_000, "more than 32 levels", id="depth"),
        pytest.param("#" * 2**20, "larger than 1 MB", id="size"),
        pytest.param(
            "space:\n" + "".join(f"  k{i}: [1, 2]\n" for i in range(99)), "10,000 trials", id="grid"
        ),
    ],
)
def test_a_mistake_gets_one_message_before_anything_starts(
    write_sweep, tmp_path, capsys, monkeypatch, text, message
):
    monkeypatch.setattr("distrain.runtime.launchers.ray.cluster.RayLease", None)
    good, bad = write_sweep(name="good.yaml"), write_sweep(text)
    assert cli.main(["tune", str(good), str(bad), "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(bad) in line and re.search(message, line)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("reference", "code", "message"),
    [
        ("my_part.py", "", "does not exist. Did you mean `my_parts.py`"),
        ("my_part", "", "no module `my_part`"),
        (
            "other.py",
            "model_creater = data_creator = optimizer_creator = id",
            "Is it `model_creater`",
        ),
        ("other", "from my_parts import *\nsheduler_creator = id", "mean `scheduler_creator`"),
        ("other", "from my_parts import *\nafter_epoch = lambda t: 0", "after_epoch is called as"),
        ("other.py", "1 / 0", "raised ZeroDivisionError"),
    ],
)
def test_creators_that_cannot_be_used_are_named(write_sweep, reference, code, message):
    write_sweep(code, "other.py", head="")
    loaded = spec.load(write_sweep(head=f"creators: {reference}"), {})
    with pytest.raises(ArgumentError, match=message), loaded.keywords():
        pass


@pytest.mark.parametrize("name", ["mine.py", "json.py", "my parts.py"])
def test_two_sweeps_may_each_have_creators_of_the_same_name(tmp_path, name):
    for number in range(2):
        folder = tmp_path / str(number)
        folder.mkdir()
        (folder / "helper.py").write_text(f"def make(config): return {number}")
        names = "model_creator = data_creator = optimizer_creator"
        (folder / name).write_text(f"from helper import make\n{names} = make")
        (folder / "sweep.yaml").write_text(f"creators: {name}")
        with spec.load(folder / "sweep.yaml", {}).keywords() as (keywords, _):
            assert keywords["model_creator"]({}) == number
