"""Runs the sweep and prints its counts. It needs `nybble` on the PATH, and exits with 1 if a route failed.

    python tests/python/sweep RESULTS.jsonl [TYPE...] [--jobs N] [--all-formats]

RESULTS.jsonl gains a line for each case. A later run repeats only the cases that failed or are missing there.
"""

import argparse
import collections
import gc
import json
import logging
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", HF_DEACTIVATE_ASYNC_LOAD="1", TQDM_DISABLE="1")
sys.path[0] = str(Path(__file__).parents[1])

from sweep import routes, tiny  # noqa: E402

SECONDS_FOR_A_CASE = 300
# Of CPU time. A few models stay large however their configs shrink, and would take most of the sweep's time.
SECONDS_FOR_THE_DENSE_MODEL = 4


def read(path):
    """The latest result of each case."""
    lines = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return {tuple(line["case"]): line["routes"] for line in lines}


def record(path, case, results):
    with path.open("a") as file:
        file.write(json.dumps({"case": case, "routes": results}) + "\n")


def has_failed(results):
    return any(result.startswith("FAILED") for result in results.values())


def give_up(*_):
    raise SystemExit("it is too slow")  # Not an Exception, which `tiny.build` would take for a misfit.


def run_case(model_type, dtype, format, seconds=SECONDS_FOR_THE_DENSE_MODEL):
    with tempfile.TemporaryDirectory() as folder:
        signal.signal(signal.SIGPROF, give_up)
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            case = routes.Case(*tiny.build(model_type), dtype, format, Path(folder))
        except (Exception, SystemExit) as failure:  # No code of nybble's has run yet.
            return {"dense": f"no model: {routes.describe(failure)}"}
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return routes.take_routes(case)


def run_all(cases, path, jobs):
    """Each type runs in a fork, so the imports are paid for once, and a crash ends only that type."""
    by_type = collections.defaultdict(list)
    for case in cases:
        by_type[case[0]].append(case)
    running = 0
    for own_cases in by_type.values():
        if running == jobs:
            os.wait()
            running -= 1
        running += 1
        if os.fork() == 0:
            for case in own_cases:
                record(path, case, {"process": "FAILED: it crashed, or ran out of time"})
                signal.alarm(SECONDS_FOR_A_CASE)
                record(path, case, run_case(*case))
            os._exit(0)
    for _ in range(running):
        os.wait()


def summarize(results):
    outcomes, counts = collections.defaultdict(set), collections.Counter()
    for case, by_route in sorted(results.items()):
        for route, result in by_route.items():
            outcome = result.partition(":")[0]
            outcomes[outcome].add(case[0])
            counts[route, outcome] += 1
            if outcome == "FAILED":
                print(*case, route, result)
    for (route, outcome), count in sorted(counts.items()):
        print(f"{route:20}{outcome:10}{count:5} cases")
    print("Refused:", *sorted(outcomes["refused"]))
    print("With a note that transformers cannot read some output:", *sorted(outcomes["noted"]))
    passed = outcomes["right"] - outcomes["FAILED"] - outcomes["refused"]
    print(
        f"Of {len({case[0] for case in results})} types, {len(passed - outcomes['no model'])} passed in "
        f"every case, {len(passed & outcomes['no model'])} in those that the dense model runs in, "
        f"{len(outcomes['refused'])} were refused and {len(outcomes['FAILED'])} failed."
    )
    return bool(outcomes["FAILED"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*", help="by default, every type that has a model class")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--all-formats", action="store_true", help="instead of one for each of the two dtypes"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)

    cases = [
        (model_type, dtype, format)
        for model_type in arguments.types or tiny.model_types()
        for dtype, usual in zip(routes.DTYPES, routes.formats_for(model_type), strict=True)
        for format in (routes.FORMATS if arguments.all_formats else [usual])
    ]
    earlier = read(arguments.results)
    for format in ("nf4", "fp8"):  # Imports whatever the routes and the two peers need.
        run_case("llama", "bfloat16", format, SECONDS_FOR_A_CASE)
    gc.freeze()
    run_all(
        [c for c in cases if c not in earlier or has_failed(earlier[c])], arguments.results, arguments.jobs
    )
    results = read(arguments.results)
    return summarize({case: results[case] for case in cases if case in results})


sys.exit(main())
