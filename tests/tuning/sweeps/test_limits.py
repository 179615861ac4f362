"""Files whose entries are each allowed, but are too much together, and text that is no text."""

import json
import random
import re
import subprocess
import sys

import numpy as np
import pytest
from ray import tune
from ray.tune.search.variant_generator import generate_variants

from distrain.config import nested
from distrain.sweeps.run import for_each
from distrain.sweeps.spec import space
from distrain.tuning.text import printable


def keys(count, entry):
    return "space:\n" + "".join(f"  k{i}: {entry}\n" for i in range(count))


ALIASES = "choice(&a0 0, " + ", ".join(f"&a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(5))
RANGE, HUNDRED, HUGE = "uniform(0, 1)", list(range(100)), "9" * 400
TOO_MUCH = {
    "samplers with aliases": (keys(3000, f"'{ALIASES})'"), "3,000 keys|larger than"),
    "fewer of those": (keys(300, f"'{ALIASES})'"), "samplers hold more than 100,000"),
    "searched keys": (keys(20_000, "[1]"), "20,000 keys, and the limit is 300"),
    "keys and samples": (keys(1000, RANGE) + "samples: 10000", "1,000 keys"),
    "fewer keys and samples": (keys(300, RANGE) + "samples: 10000", "500,000 values to draw"),
    "a large option": (keys(1, [list(range(5000))]) + "samples: 10000", "values to draw"),
    "for_each and samples": (f"for_each: {{x: {HUNDRED}}}\nsamples: 10000", "trials in all"),
    "for_each and config": (f"  a: {[0] * 20_000}\nfor_each: {{x: {HUNDRED}}}", "values in all"),
    "a grid in a grid": (keys(1, [[{"grid_search": HUNDRED}] * 9]), "lone `grid_search`"),
    "code in a grid": (keys(1, [{"eval": "1 / 0"}]), "lone `eval`"),
    "brackets": ("scheduler: {name: asha, brackets: 1000000000}", "brackets"),
    "epochs": ("epochs: 1e30", "epochs may be"),
    "steps": (f"steps: {'9' * 99}", "steps may be"),
    "a bound": (keys(1, f"{{low: 0, high: {HUGE}}}"), "line 5: .*more than 100 digits"),
    "a bound in a sampler": (keys(1, f"randint(0, {HUGE})"), "k0: .*more than 100 digits"),
    "a quoted bound": (keys(1, f"{{low: 0, high: '{HUGE}'}}"), "more than 100 digits"),
    "an option": (f"scheduler: {{name: pbt, burn_in_period: {HUGE}}}", "100 digits"),
    "digits that are no number": (f"epochs: {'9' * 500_000}x", "epochs must be"),
    "a NUL in a file's name": ('space: "a\\0b.yaml"', "space: .*holds a NUL"),
    "a NUL in for_each": ('for_each: {config: ["a\\0b"]}', "config: .*holds a NUL"),
    "a NUL in start_from": ('start_from: "a\\0b"', "start_from"),
    "repeats": (keys(100, RANGE) + f"samples: 100\nrepeat: {{seed: {HUNDRED}}}", "values to draw"),
    "an unknown home": ("space: ~nobody-has-this-name/a.yaml", "does not exist"),
    "no name": ("scheduler: {name: , grace_period: 2}", "it needs a name"),
    "escape codes": ('mode: "\\e[2J\\x9b\\r"', r"`\\u001b\[2J\\u009b\\u000d` is not one of"),
}
# A limit that fails must fail this test, and not take the machine with it.
UNDER_A_CAP = """
import contextlib, io, json, resource, sys
import psutil, ray.tune
from distrain import cli
from distrain.sweeps.run import commands

commands.tune = None
for kind, most in [
    (resource.RLIMIT_AS, psutil.Process().memory_info().vms + 2**30),
    (resource.RLIMIT_CPU, int(sum(psutil.Process().cpu_times()[:2])) + 60),
]:
    resource.setrlimit(kind, (most, most))
for file in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main(["tune", file, "--out", f"{file}.out"])
    print(json.dumps([status, errors.getvalue()]))
"""


@pytest.mark.slow  # it starts the command
def test_too_much_gets_one_message_under_a_cap_on_memory_and_time(write_sweep):
    files = [write_sweep(text, f"{i}.yaml") for i, (text, _) in enumerate(TOO_MUCH.values())]
    files.append(write_sweep(f'{{"epochs": {HUGE}}}', "long.json", head=""))
    files.append(write_sweep('creators: "a\\0/b.py"', "nul.yaml", head=""))
    expected = [message for _, message in TOO_MUCH.values()] + ["100 digits", "does not exist"]
    ran = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *files], capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    for line, file, message in zip(ran.stdout.splitlines(), files, expected, strict=True):
        status, text = json.loads(line)
        assert status == 2 and str(file) in text and re.search(message, text), text[:500]
        assert text.removesuffix("\n").isprintable()


@pytest.mark.parametrize(
    "text",
    [
        keys(50, RANGE) + "samples: 10000",
        keys(300, "choice(a, b, c)") + "samples: 1000",
        keys(2, HUNDRED),
        keys(10, RANGE) + f"samples: 500\nfor_each: {{x: {HUNDRED}}}",
        f"  labels: {list(range(5000))}\nfor_each: {{x: [1, 2]}}",
    ],
    ids=["samples", "keys", "grid", "for_each", "config"],
)
def test_the_largest_sweeps_that_people_run_are_allowed(write_sweep, text):
    assert for_each.load(write_sweep(text), {})


@pytest.mark.parametrize("seed", range(20))
def test_the_draws_are_tunes_so_that_a_stored_sweep_extends_as_it_would_have(seed):
    domains = [
        tune.loguniform(1e-4, 1),
        tune.qrandint(0, 64, 8),
        tune.randn(),
        tune.choice(["a", [1, 2], {"b": 3}]),
        tune.grid_search([1, 2]),
        tune.grid_search([{"c": 1}, None, "d"]),
    ]
    paths = [("z",), ("b", "y"), ("a",), ("b", "x"), ("c", "d", "e"), ("B",)]
    shuffle = random.Random(seed)
    searched = dict(zip(shuffle.sample(paths, 6), shuffle.sample(domains, 6), strict=True))
    generator = np.random.default_rng(seed)
    expected = [
        variant
        for _ in range(2)
        for _, variant in generate_variants(nested(searched), random_state=generator)
    ]
    assert space.draw(searched, {}, 2, seed) == expected


def test_a_sampler_inside_a_choice_is_drawn_too():
    drawn = space.draw({("x",): tune.choice([{"y": tune.randint(3, 4)}])}, {}, 2, seed=0)
    assert drawn == [{"x": {"y": 3}}] * 2


def test_control_characters_are_written_so_that_json_reads_them_back():
    value = {"a": "\x1b[31m\x9b\x7f\0\r\té\udcff"}
    text = printable(json.dumps(value, ensure_ascii=False))
    assert text.isprintable() and json.loads(text) == value
    assert printable("a,b\r\n\tc\n") == "a,b\r\n\tc\n"
