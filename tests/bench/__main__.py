import argparse
import contextlib
import pickle
import signal
import sys
from pathlib import Path

from . import report
from .cases import CASES, Case
from .launch import BUILD, REPOSITORY
from .race import Results, Row
from .stage import Stage

MARK = "<!-- ./dev bench --write replaces all that follows. -->\n"


def record(case: Case, model: str) -> Path:
    return BUILD / "bench" / f"{case.__name__} {model}.results"


def recorded_rows() -> list[Row]:
    """From the latest run of each part that has been run in this checkout."""
    paths = [record(case, model) for case, models in CASES.items() for model in models]
    return merge([pickle.loads(path.read_bytes()) for path in paths if path.exists()]).rows


def merge(parts: list[Results]) -> Results:
    rows = [row for part in parts for row in part.rows]
    return Results(rows, list(dict.fromkeys(note for part in parts for note in part.notes)))


def main() -> None:
    names = [case.__name__ for case in CASES]
    parser = argparse.ArgumentParser("./dev bench", description="Races tensord against its rivals.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(names)}")
    known = list(dict.fromkeys(model for models in CASES.values() for model in models))
    parser.add_argument("--model", action="append", choices=known, help="only these models")
    parser.add_argument("--rounds", type=int, help="how many turns each rival takes")
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--write", action="store_true", help="update docs/performance.md")
    purpose.add_argument(
        "--against", type=Path, metavar="FOLDER", help="race the build of that checkout instead"
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    other = options.against and options.against.resolve() / "build"
    if other and not (other / "bin/tensord-bench").exists():
        parser.error(f"{other} has no bin/tensord-bench. Run ./dev build in that checkout.")

    chosen = [
        (case, model)
        for case, models in CASES.items()
        for model in models
        if case.__name__ in (options.cases or names) and model in (options.model or models)
    ]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no mount stays behind.
    parts = []
    with contextlib.ExitStack() as stack:
        stage = Stage(stack, options.rounds, other)
        for case, model in chosen:
            print(f"{case.__name__}, {model}", file=sys.stderr)
            parts.append(stage.begin(model))
            case(stage, model)
            if not other:
                record(case, model).write_bytes(pickle.dumps(parts[-1]))
    results = merge(parts)
    print(report.table(results.rows), *results.notes, sep="\n")
    if options.write:
        rows = report.published(recorded_rows())
        page = REPOSITORY / "docs/performance.md"
        page.write_text(f"{page.read_text().split(MARK)[0]}{MARK}\n{report.table(rows)}")
        page.with_suffix(".svg").write_text(report.chart(rows))


main()
