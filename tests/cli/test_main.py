import subprocess
import sys

import pytest

from tests.cli.commands import refusal, treadle
from treadle.cli._output import printable

COMMANDS = ["demo", "train", "evaluate", "predict", "report", "export", "inspect", "launch"]


def test_help_lists_every_command_and_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "treadle", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "treadle.cli" in imported
    assert not imported & {"jax", "numpy"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name):
    outcome = treadle(name, "--help")
    assert outcome.status == 0
    assert f"usage: treadle {name}" in outcome.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch-size", "0"], "--batch-size: expected a whole number of at least 1"),
        (["--epochs", "1.5"], "--epochs: expected a whole number"),
        (["--epochs", "1", "--steps", "1"], "not allowed with"),
        (["--lr", "nan"], "expected a positive number"),
        (["--lr", "0"], "expected a positive number"),
        (["--seed", str(2**64)], "expected at most"),
        (["--valid-fraction", "1"], "between 0 and 1"),
        (["--model", "vgg"], "expected one of cnn, mlp"),
        (["--model", "mlp", "--pretrained"], "--pretrained needs --model resnet18"),
        (["--fine-tune", "all"], "Add --pretrained"),
        (["--layout", "data=3,fsdp=5"], "needs 15 devices"),
        (["--layout", "rows=2"], "Cannot read the layout"),
        (["--process-id", "0"], "host:port"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    assert message in refusal("train", "photos", *flags)


def test_control_characters_are_shown_and_other_text_is_kept():
    assert printable("\x1b[31m\u202e\udce9\n") == r"\x1b[31m\u202e\udce9\n"
    assert printable("[bold] café 猫") == "[bold] café 猫"
