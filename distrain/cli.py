"""The ``distrain`` command."""

import argparse
import contextlib
import json
import os
import sys
import time
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distrain.errors import ArgumentError, DistrainError
from distrain.pipes import ignoring_closed_pipes
from distrain.sweeps.run.head_start import early_ray
from distrain.tuning.text import printable

BAD_INPUT, FAILED, INTERRUPTED = 2, 1, 130


@ignoring_closed_pipes()
def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    is_own_sweep = arguments is None and args.run is _tune and all(map(os.path.isfile, args.files))
    try:
        with early_ray(args.address) if is_own_sweep else contextlib.nullcontext():
            status: int = args.run(args)
    except DistrainError as error:
        return _complain(error)
    except KeyboardInterrupt:
        hint = " Add --resume to go on." if "resume" in args else ""
        print(f"distrain: interrupted.{hint}", file=sys.stderr)
        return INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("distrain", description="From a sweep file to the best model.")
    parser.add_argument("--version", action="version", version=f"distrain {version('distrain')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    train = command("train", _train, "train the file's config, with no search")
    tune = command("tune", _tune, "run one or several sweeps")
    report = command("report", _report, "write best/, trials.csv and report.html; runs no code")
    evaluate = command("eval", _evaluate, "score the best weights, by the creators that DIR names")
    check = command("check", _check, "try in a few steps whether the file's job is exact")
    for each in (train, check):
        each.add_argument("file", metavar="FILE")
    train.add_argument("--schedule", metavar="JSON", help="replay a sweep's best/schedule.json")
    tune.add_argument("files", metavar="FILE", nargs="+")
    pairs: dict[str, Any] = {"type": _pair, "action": "append", "default": []}
    tune.add_argument("--space", metavar="KEY=SAMPLER", help="as in lr='uniform(0,1)'", **pairs)
    tune.add_argument("--scheduler", help="none, pbt, pb2, asha, hyperband or median")
    tune.add_argument("--searcher", help="random or optuna")
    tune.add_argument("--samples", type=int, metavar="N", help="draws for each point of the grid")
    tune.add_argument("--max-concurrent", type=int, metavar="N", help="trials at a time")
    for each in (train, tune, evaluate, check):
        each.add_argument("--set", metavar="KEY=VALUE", help="change a key of the config", **pairs)
    for each in (train, tune):
        each.add_argument("--out", metavar="DIR", help="default: runs/ and the file's name")
        each.add_argument("--seed", type=int, metavar="N")
        each.add_argument("--address", help="of a Ray cluster; default: this machine alone")
        each.add_argument(
            "--resume", action="store_true", help="go on with the run in DIR, or extend it"
        )
        each.add_argument(
            "--overwrite", action="store_true", help="replace the run in DIR, given a result"
        )
    for each in (report, evaluate):
        each.add_argument("folder", metavar="DIR")
    return parser


# Each command imports for itself, so that --help does not wait for torch.


def _train(args: argparse.Namespace) -> int:
    from distrain.sweeps.run import commands, single
    from distrain.tuning.schedule import Schedule

    specs = _specs(args.file, args, reads_space=False)
    schedule = Schedule.load(args.schedule) if args.schedule else None
    if schedule is not None:
        specs = [single.following_schedule(spec, schedule) for spec in specs]
    plan, statuses = commands.Plan(specs, "train", args.out, args.resume, args.overwrite), [0]
    commands.train(plan, schedule, args.address, lambda error: statuses.append(_complain(error)))
    return max(statuses)


def _tune(args: argparse.Namespace) -> int:
    began = time.monotonic()  # time_limit counts the imports too
    from distrain.sweeps.run import commands

    plans: dict[Path, commands.Plan] = {}
    for file in args.files:
        specs = _specs(file, args)
        out = Path(args.out, specs[0].name) if args.out and len(args.files) > 1 else args.out
        plan = commands.Plan(specs, "tune", out, args.resume, args.overwrite)
        plan.began = began
        if plans.setdefault(plan.path, plan) is not plan:
            raise ArgumentError(f"Two files would both write to {plan.path}. Rename one.")
    statuses = [0]
    commands.tune(
        list(plans.values()),
        args.max_concurrent,
        args.address,
        lambda error: statuses.append(_complain(error)),
    )
    return max(statuses)


def _check(args: argparse.Namespace) -> int:
    from distrain.check.files import check_file

    findings = [finding for spec in _specs(args.file, args) for finding in check_file(spec)]
    return FAILED if findings else 0


def _report(args: argparse.Namespace) -> int:
    from distrain.sweeps.run.commands import report

    report(args.folder)
    return 0


def _evaluate(args: argparse.Namespace) -> int:
    from distrain.fit.history import as_plain_data, json_line
    from distrain.sweeps.run.commands import evaluate

    result = evaluate(args.folder, _parsed(args.set))
    print(json.dumps(json.loads(json_line(as_plain_data(result))), indent=2))
    return 0


def _specs(file: str, args: argparse.Namespace, reads_space: bool = True) -> list[Any]:
    from distrain.sweeps.run import for_each

    flags = {
        name: getattr(args, name, None) for name in ("scheduler", "searcher", "samples", "seed")
    }
    changes = {name: value for name, value in flags.items() if value is not None}
    space = dict(_parsed(getattr(args, "space", [])))
    return for_each.load(file, changes | {"space": space}, _parsed(args.set), reads_space)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise argparse.ArgumentTypeError(f"expected key=value, not {text!r}")
    return key.strip(), value.strip()


def _parsed(pairs: list[tuple[str, str]]) -> list[tuple[str, Any]]:
    from distrain.sweeps.spec.documents import parse_value

    return [(key, parse_value(value)) for key, value in pairs]


def _complain(error: DistrainError) -> int:
    cause = error.__cause__
    if cause is not None and "raised" in str(error):  # the user's own code: show them where
        traceback.print_exception(cause)
    print(printable(f"distrain: {error}"), file=sys.stderr)
    return BAD_INPUT if isinstance(error, ValueError) else FAILED
