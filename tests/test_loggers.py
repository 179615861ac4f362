import json
import shutil
import struct
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrain import ArgumentError, WorkerError
from distrain.loggers import Logger, MLflowLogger, TensorBoardLogger, WandbLogger
from tests.test_fitting import Logs


def test_loggers_that_start_in_the_same_second_keep_each_others_events(tmp_path):
    for step in range(5):
        logger = TensorBoardLogger(tmp_path)
        logger.log_scalars({"loss": step / 4}, step)
        logger.close()
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(s, s / 4) for s in range(5)]


def break_and_resume(make_trainer, run_dir, make_logger):
    """The first fit logs up to step 12, of which the last four run again."""
    options = {"max_steps": 18, "validate_every": 4, "run_dir": run_dir}
    first, second = (make_trainer(training_operator_cls=Logs) for _ in range(2))
    first.fit(**options | {"max_steps": 8}, loggers=[make_logger()])
    older = (run_dir / "last.pt").read_bytes()
    first.apply_all_operators(lambda operator: setattr(operator, "fails_at", 14))
    with pytest.raises(WorkerError, match="power cut"):
        first.fit(**options, loggers=[make_logger()])
    (run_dir / "last.pt").write_bytes(older)
    history = second.fit(**options, loggers=[make_logger()])
    return [(row["global_step"], row["val_loss"]) for row in history]


TWICE = [(step, 2 * step) for step in range(1, 19)]


@pytest.mark.filterwarnings("error:MLflowLogger")
def test_mlflow_gets_one_run_with_each_step_once(make_trainer, tmp_path, mlflow):
    client, uri = mlflow, mlflow.tracking_uri
    losses = break_and_resume(make_trainer, tmp_path, lambda: MLflowLogger("e", tracking_uri=uri))
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    for name, expected in (("val_loss", losses), ("twice", TWICE)):
        logged = client.get_metric_history(run.info.run_id, name)
        assert sorted((metric.step, metric.value) for metric in logged) == expected
    assert (run.info.status, run.data.params) == ("FINISHED", {"batch_size": "12"})
    assert len(client.list_artifacts(run.info.run_id, "picture")) == 5


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()  # its tables take seconds to make
    return path


@pytest.fixture
def mlflow(empty_database, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRUNCATE_LONG_VALUES", "false")
    return MlflowClient(f"sqlite:///{shutil.copy(empty_database, tmp_path)}")


def only_run(client, experiment="e"):
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


ODD_NAMES = ["a//b", "a/./b", "./a", "a/", "/a", "../a", "a/../b", "..a", ".", "", "a@1", "a#1"]
ODD_NAMES += ["x" * 300 + "1", "x" * 300 + "2", "caf\udce9", "a_1", "loss", "a/b", "a./b"]


def test_odd_names_and_values_all_reach_mlflow_and_stay_apart(mlflow):
    numbers = {name: number for number, name in enumerate(ODD_NAMES)}
    config = numbers | {"long": "y" * 9000, "raw": "caf\udce9\0"}
    for step in (1, 2):  # the second is a resumed run
        tags = {"a//b": "z" * 9000}
        logger = MLflowLogger("e", tracking_uri=mlflow.tracking_uri, tags=tags, run_name="n" * 300)
        logger.open("id", config)
        for sent in range(1, step + 1):
            logger.log_scalars(numbers | {"flag": True}, sent)
        logger.log_images("../a//b", np.zeros((1, 3, 2, 2), np.uint8), step)
        logger.close()
    run = only_run(mlflow)
    metrics, parameters = dict(run.data.metrics), dict(run.data.params)
    assert metrics.pop("flag") == 1 and sorted(metrics.values()) == sorted(numbers.values())
    assert all(metrics[name] == numbers[name] for name in ODD_NAMES[-4:])
    for name in metrics:
        assert sorted(m.step for m in mlflow.get_metric_history(run.info.run_id, name)) == [1, 2]
    assert (parameters.pop("long"), parameters.pop("raw")) == ("y" * 6000, r"caf\udce9\0")
    assert parameters == {name: str(int(value)) for name, value in metrics.items()}
    assert (
        "long" not in run.data.tags and len(mlflow.list_artifacts(run.info.run_id, "_/a/_/b")) == 2
    )


def test_what_a_stricter_mlflow_refuses_costs_nothing_else(mlflow, make_trainer, monkeypatch):
    monkeypatch.setattr("mlflow.utils.validation.MAX_ENTITY_KEY_LENGTH", 20)
    trainer = make_trainer(config={"a_key_of_very_many_letters": 1, "batch_size": 12})

    def add(trainer, result):
        result["a_metric_of_very_many_letters"] = 1.0

    with pytest.warns(UserWarning, match="MLflowLogger has raised"):
        logger = MLflowLogger("e", tracking_uri=mlflow.tracking_uri)
        history = trainer.fit(2, loggers=[logger], callbacks=[add])
    run = only_run(mlflow)
    logged = mlflow.get_metric_history(run.info.run_id, "val_loss")
    assert [metric.value for metric in logged] == [row["val_loss"] for row in history]
    assert (run.info.status, run.data.params) == ("FINISHED", {"batch_size": "12"})


@pytest.mark.filterwarnings("error:MLflowLogger")
def test_after_its_experiment_is_deleted_a_run_goes_to_a_new_one(mlflow, make_trainer, tmp_path):
    def fit(epochs):
        logger = MLflowLogger("e", tracking_uri=mlflow.tracking_uri)
        return make_trainer().fit(epochs, run_dir=tmp_path / "run", loggers=[logger])

    fit(1)
    mlflow.delete_experiment(mlflow.get_experiment_by_name("e").experiment_id)
    fit(2)
    losses = [row["val_loss"] for row in fit(3)]
    logged = mlflow.get_metric_history(only_run(mlflow, "e (2)").info.run_id, "val_loss")
    assert [metric.value for metric in logged] == losses
    assert mlflow.get_experiment_by_name("e").lifecycle_stage == "deleted"


def wandb_rows(path):
    """An offline run's file has a header of 7 bytes, and then blocks in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, data = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        at += -at % 32768 if -at % 32768 < 7 else 0
        size, kind = struct.unpack_from("<HB", content, at + 4)
        data, at = data + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            items, data = Record.FromString(data).history.item, b""
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_gets_one_run_with_each_step_once(make_trainer, tmp_path, monkeypatch):
    import wandb

    for name in ("HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    folders = (time.sleep(1) or tmp_path for _ in range(3))  # wandb names its folders by the second
    losses = break_and_resume(make_trainer, tmp_path, lambda: WandbLogger(dir=next(folders)))
    wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(files) == 3 and len({file.name for file in files}) == 1
    rows = [row for file in files for row in wandb_rows(file)]
    for name, expected in (("val_loss", losses), ("twice", TWICE)):
        assert [(row["global_step"], row[name]) for row in rows if name in row] == expected


def test_a_logger_that_fails_gets_one_warning_and_what_it_missed_on_resume(make_trainer, tmp_path):
    class Flaky(Logger):
        def __init__(self, is_down):
            self.is_down, self.steps = is_down, []

        def log_scalars(self, scalars, step):
            assert not self.is_down, "no route to host"
            self.steps += [step] * ("val_loss" in scalars)

    with pytest.warns(UserWarning, match="Flaky has raised.*no route") as caught:
        assert len(make_trainer().fit(2, run_dir=tmp_path, loggers=[Flaky(True)])) == 2
    make_trainer().fit(3, run_dir=tmp_path, loggers=[logger := Flaky(False)])
    assert (len(caught), logger.steps) == (1, [9, 18, 27])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ArgumentError, match=r"pip install 'distrain\[wandb\]'"):
        WandbLogger()
