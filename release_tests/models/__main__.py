"""Train other people's models, built tiny, against a plain loop and through `check`.

pip install timm  # with the torchvision that fits your torch
python -m release_tests.models [PART_OF_A_NAME ...]
"""

import argparse
import importlib.util
import json
import os
import warnings
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch

from release_tests.models import hugging_face, images
from release_tests.models.case import Case
from release_tests.models.experiments import EXPERIMENTS, Outcome, Verdict, outcomes

CASES = [*hugging_face.cases(), *images.cases()]
SOUND, MAX_REFUSED = {Verdict.EXACT, Verdict.REFUSED}, 0.1

Results = dict[str, dict[str, Outcome]]  # by case and experiment


def run(case: Case, experiments: list[str]) -> Iterator[tuple[str, Outcome]]:
    if lacking := [name for name in case.libraries if not importlib.util.find_spec(name)]:
        not_run = Outcome(Verdict.NOT_RUN, f"needs {' and '.join(lacking)}")
        yield from ((name, not_run) for name in experiments)
    elif experiments:
        yield from outcomes(case, experiments)


def settled_in(path: Path) -> Results:
    """The rows of an earlier run that need not run again."""
    results: Results = {}
    for row in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        if (verdict := Verdict(row["verdict"])) in SOUND:
            outcome = Outcome(verdict, row["detail"])
            results.setdefault(row["model"], {})[row["experiment"]] = outcome
    return results


def verdict_of(found: dict[str, Outcome]) -> Verdict:
    return max((outcome.verdict for outcome in found.values()), key=list(Verdict).index)


def as_table(cases: list[Case], results: Results) -> str:
    lines = ["| Kind | Exact | Not exact |", "|---|---|---|"]
    for kind, members in groupby(cases, key=lambda case: case.kind):
        verdicts = {case.name: verdict_of(results[case.name]) for case in members}
        exact = [name for name, verdict in verdicts.items() if verdict is Verdict.EXACT]
        others = [f"{name}: {verdict}" for name, verdict in verdicts.items() if name not in exact]
        lines.append(f"| {kind} | {', '.join(exact)} | {'; '.join(others)} |")
    return "\n".join(lines)


def has_passed(results: Results) -> bool:
    verdicts = list(map(verdict_of, results.values()))
    return set(verdicts) <= SOUND and verdicts.count(Verdict.REFUSED) <= MAX_REFUSED * len(CASES)


def main() -> None:
    parser = argparse.ArgumentParser("release_tests.models", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names or kinds to run; default: all")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    parser.add_argument("--out", type=Path, default=Path("runs/models.jsonl"), help="for the rows")
    parser.add_argument("--resume", action="store_true", help="run what is open or failed in --out")
    args = parser.parse_args()
    cases = [
        case
        for case in CASES
        if any(part.lower() in f"{case.kind}/{case.name}".lower() for part in args.names or [""])
    ]
    if not cases:
        parser.error(f"no such model. There are: {', '.join(case.name for case in CASES)}")

    os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    settled = settled_in(args.out) if args.resume else {}
    results = {case.name: settled.get(case.name, {}) for case in cases}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("a" if args.resume else "w") as file:
        for case in cases:
            found = results[case.name]
            for name, outcome in run(case, [name for name in args.only if name not in found]):
                found[name] = outcome
                row = {"model": case.name, "experiment": name} | outcome._asdict()
                print(json.dumps(row), file=file, flush=True)
                if outcome.verdict is not Verdict.EXACT:
                    print(f"  {name}: {outcome.verdict}: {outcome.detail[:200]}")
            print(f"{case.name}: {verdict_of(found)}", flush=True)
    verdicts = list(map(verdict_of, results.values()))
    print(f"\n{as_table(cases, results)}\n")
    print(", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in Verdict))
    raise SystemExit(not has_passed(results))


if __name__ == "__main__":
    main()
