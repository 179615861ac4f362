"""Each job must finish with an unbroken run's bits and rows, and leave nothing behind."""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from release_tests import s3
from release_tests.endings.draws import Draw, faults_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 200], metavar=("FROM", "TO"))
    parser.add_argument("--jobs", type=int, default=2, help="that run at once")
    args = parser.parse_args()

    def check(seed: int) -> bool:
        try:
            faults = faults_of(draw := Draw.of(seed), url)
        except RuntimeError as error:
            faults = [str(error)]
        print(seed, *draw[:-1], " ".join(faults) or "ok", sep=" | ", flush=True)
        return not faults

    with s3.running() as store, ThreadPoolExecutor(args.jobs) as pool:
        url = store.url("endings")
        outcomes = Counter(pool.map(check, range(*args.seeds)))
    print(f"{outcomes[True]} of {outcomes.total()} endings are right.")
    raise SystemExit(bool(outcomes[False]))


if __name__ == "__main__":
    main()
