import argparse
import contextlib
import sys

from . import report
from .cases import CASES
from .launch import REPOSITORY
from .race import Results
from .stage import Stage

MARK = "<!-- ./dev bench --write replaces all that follows. -->\n"


def main() -> None:
    names = [case.__name__ for case in CASES]
    parser = argparse.ArgumentParser("./dev bench", description="Races tensord against its rivals.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(names)}")
    parser.add_argument("--model", action="append", help="only real, llama, small or large")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each rival (default: 3)")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    results = Results(options.rounds)
    try:
        with contextlib.ExitStack() as stack:
            stage = Stage(stack, results)
            for case, models in CASES.items():
                for model in models:
                    if case.__name__ in (options.cases or names) and model in (
                        options.model or models
                    ):
                        print(f"{case.__name__}, {model}", file=sys.stderr)
                        case(stage, model)
    finally:
        print(report.table(results))
    if options.write:
        page = REPOSITORY / "docs/performance.md"
        page.write_text(f"{page.read_text().split(MARK)[0]}{MARK}\n{report.table(results)}")
        page.with_suffix(".svg").write_text(report.chart(results, "llama"))


main()
