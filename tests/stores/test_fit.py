"""`fit` with its run folder on a real S3 server."""

import contextlib
import json
import time

import pytest
from torch.utils.data import DataLoader

from distrain import ArgumentError, DistrainError, checkpoint
from tests.parts import dataset

pytestmark = pytest.mark.s3


def epochs_logged(server, url):
    lines = server.direct.cat_file(f"{url}/metrics.jsonl").splitlines()
    return [json.loads(line)["epoch"] for line in lines]


@pytest.mark.parametrize("fault", ["refusing", "hanging"])
def test_training_goes_on_and_warns_while_the_store_is_away(
    make_trainer, server, proxy, url, recwarn, impatient, fault
):
    def outage(trainer, row):
        if row["epoch"] == 2:
            away.enter_context(getattr(proxy, fault)())
        if row["epoch"] == 5:  # so three epochs have been trained without it
            while not any("Training goes on" in str(found.message) for found in recwarn):
                time.sleep(0.05)
            away.close()

    with contextlib.ExitStack() as away:
        make_trainer(timeout_s=3).fit(6, run_dir=url, callbacks=[outage])
    assert checkpoint.read(f"{url}/last.pt")["epoch"] == 6
    assert epochs_logged(server, url) == [1, 2, 3, 4, 5, 6]


def test_a_run_is_not_begun_anew_while_the_store_is_away(
    make_trainer, server, proxy, url, impatient
):
    make_trainer().fit(2, run_dir=url)
    with proxy.refusing(), pytest.raises(DistrainError, match="Could not connect"):
        make_trainer().fit(3, run_dir=url)
    assert len(make_trainer().fit(3, run_dir=url)) == 3
    assert epochs_logged(server, url) == [1, 2, 3]


def test_a_second_fit_on_one_url_is_refused(make_trainer, server, url):
    def second(trainer, row):
        with pytest.raises(ArgumentError, match="Another fit is running"):
            make_trainer().fit(2, run_dir=url)

    make_trainer().fit(1, run_dir=url, callbacks=[second])
    assert epochs_logged(server, url) == [1]


def test_ten_times_the_saves_upload_at_most_twelve_times_the_bytes(make_trainer, proxy, url):
    def uploaded(steps):
        trainer = make_trainer(data_creator=lambda _: DataLoader(dataset(2000), 1))
        proxy.reset_counts()
        trainer.fit(max_steps=steps, checkpoint_every=100, log_every=1, run_dir=f"{url}/{steps}")
        return proxy.uploaded

    short, long = uploaded(100), uploaded(1000)
    assert short < long <= 12 * short
