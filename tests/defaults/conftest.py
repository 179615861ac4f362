import pytest
from ray import tune


@pytest.fixture
def run_tune(cluster, tmp_path):
    def run(trainable, space, iterations=1, **options):
        return tune.run(
            trainable,
            config=space,
            metric="val_loss",
            mode="min",
            stop={"training_iteration": iterations},
            storage_path=str(tmp_path),
            max_concurrent_trials=1,
            reuse_actors=True,
            raise_on_failed_trial=False,
            verbose=0,
            **options,
        )

    return run
