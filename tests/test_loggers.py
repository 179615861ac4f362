from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrain.loggers import TensorBoardLogger


def test_loggers_that_start_in_the_same_second_keep_each_others_events(tmp_path):
    for step in range(5):
        logger = TensorBoardLogger(tmp_path)
        logger.log_scalars({"loss": step / 4}, step)
        logger.close()
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(s, s / 4) for s in range(5)]
