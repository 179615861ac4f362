"""A few drawn endings, with the run folder on S3."""

import pytest

from release_tests.endings.draws import Draw, faults_of

pytestmark = pytest.mark.s3


@pytest.mark.parametrize("seed", [0, 3, 8])
def test_the_same_command_finishes_the_run(url, seed):
    draw = Draw.of(seed)
    assert draw.is_at_url
    assert faults_of(draw, url) == []
