import json
import struct
import time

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
def test_mlflow_gets_one_run_with_each_step_once(make_trainer, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    losses = break_and_resume(make_trainer, tmp_path, lambda: MLflowLogger("e", tracking_uri=uri))
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    for name, expected in (("val_loss", losses), ("twice", TWICE)):
        logged = client.get_metric_history(run.info.run_id, name)
        assert sorted((metric.step, metric.value) for metric in logged) == expected
    assert (run.info.status, run.data.params) == ("FINISHED", {"batch_size": "12"})
    assert len(client.list_artifacts(run.info.run_id, "picture")) == 5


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
