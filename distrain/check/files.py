"""``distrain check``: the promises for a sweep file's config, and each key that it searches."""

from functools import partial
from typing import Any

from distrain.check.job import Job
from distrain.check.keys import SearchedKeys, promise_of
from distrain.check.promises import try_promises
from distrain.check.report import Findings, Report
from distrain.config import MISSING, Config, Key, merge, same, value_at, with_values
from distrain.sweeps.spec import repeats, space
from distrain.sweeps.spec.file import Spec
from distrain.trainer import TorchTrainer

_MAX_CHOICES, _NUM_DRAWS = 4, 8


def check_file(spec: Spec) -> Findings:
    report = Report()
    if spec.label:
        report.say(spec.title)
    with spec.keywords() as (keywords, after_epoch):
        job = Job(TorchTrainer, keywords | {"config": _first_config(spec, keywords["config"])})
        is_repeatable = try_promises(job, report)
        values = {key: _values(spec, key, job.config) for key in spec.space}
        keys = SearchedKeys(job, values, has_callback=after_epoch is not None)
        for key in spec.space:
            report.attempt(promise_of(key), partial(keys.run, key, is_repeatable))
    return report.conclude()


def _first_config(spec: Spec, config: Config) -> Config:
    """The file's own, in the first repeat, and with a trial's values for the keys that it lacks."""
    config = with_values(config, {k: v[0] for k, v in spec.repeat.items() if k != repeats.SEED})
    drawn = merge(config, space.draw(spec.space, config, 1, spec.seed or 0)[0])
    lacking = [key for key in spec.space if value_at(config, key, MISSING) is MISSING]
    return with_values(config, {key: value_at(drawn, key) for key in lacking})


def _values(spec: Spec, key: Key, config: Config) -> list[Any]:
    """A few choices that are words, or else two numbers. The config's own saves a run."""
    if key not in space.keys_to_read(spec.space):
        return []
    domain, own = spec.space[key], value_at(config, key)
    options = space.options_of(domain)
    if options and not all(type(option) in (int, float) for option in options):
        return sorted(options, key=lambda option: not same(option, own))[:_MAX_CHOICES]
    draws = options or [space.as_python(domain.sample(random_state=n)) for n in range(_NUM_DRAWS)]
    own = own if type(own) in (int, float) else min(draws)
    return list(dict.fromkeys([own, max(draws, key=lambda value: abs(value - own))]))
