import argparse
import contextlib
import pickle
import sys
from pathlib import Path

from . import report
from .cases import CASES, Case
from .launch import BUILD, REPOSITORY
from .race import Results
from .stage import Stage

SLOW = ("small", "tenfold", "large")
MARK = "<!-- ./dev bench --write replaces all that follows. -->\n"


def record(case: Case, model: str) -> Path:
    return BUILD / "bench" / f"{case.__name__} {model}.results"


def collect(parts: list[tuple[Case, str]]) -> Results:
    """The latest results of each part that has been run in this checkout."""
    merged = Results()
    for path in (record(*part) for part in parts):
        if path.exists():
            results = pickle.loads(path.read_bytes())
            merged.rows += results.rows
            merged.notes += results.notes
    return merged


def main() -> None:
    names = [case.__name__ for case in CASES]
    parser = argparse.ArgumentParser("./dev bench", description="Races tensord against its rivals.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(names)}")
    parser.add_argument(
        "--model", action="append", help="only real, llama, small, tenfold or large"
    )
    parser.add_argument("--rounds", type=int, help="how many turns each rival takes")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    chosen = [
        (case, model)
        for case, models in CASES.items()
        for model in models
        if case.__name__ in (options.cases or names) and model in (options.model or models)
    ]
    with contextlib.ExitStack() as stack:
        stage = Stage(stack)
        for case, model in chosen:
            print(f"{case.__name__}, {model}", file=sys.stderr)
            stage.results = Results(options.rounds or (3 if model in SLOW else 5))
            case(stage, model)
            record(case, model).write_bytes(pickle.dumps(stage.results))
    print(report.table(collect(chosen)))
    if options.write:
        results = collect([(case, model) for case, models in CASES.items() for model in models])
        page = REPOSITORY / "docs/performance.md"
        page.write_text(f"{page.read_text().split(MARK)[0]}{MARK}\n{report.table(results)}")
        page.with_suffix(".svg").write_text(report.chart(results, "llama"))


main()
