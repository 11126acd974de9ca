"""`treadle report`."""

import argparse
from pathlib import Path

from treadle.cli._output import print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", metavar="RUN", type=Path, help="any run directory, finished or still training"
    )


def run(args: argparse.Namespace) -> None:
    from treadle.report import write_report

    print_result(str(write_report(args.run_dir)))
