"""`treadle demo`: `treadle train` on the digits that scikit-learn ships."""

import argparse

from treadle.cli import _train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags]"
    _train.add_training_flags(parser)
    parser.set_defaults(valid=None, image_field=None, label_field=None, skip_damaged=False)


def run(args: argparse.Namespace) -> None:
    _train.train_and_print(args, None, "digits")
