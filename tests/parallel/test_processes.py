"""Real two-process jobs, on 127.0.0.1."""

import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests import toys
from tests.parallel import job

ENV = {"JAX_PLATFORMS": "cpu", "TREADLE_CLUSTER": ""}
JOB = (sys.executable, "-m", "tests.parallel.job")


def launch(*command):
    return toys.python("-m", "treadle", "launch", "--processes", 2, "--", *command, env=ENV)


def outcomes(done, run_dir):
    assert done.returncode == 0, done.stderr
    return [json.loads(Path(f"{run_dir}.{rank}.json").read_text()) for rank in range(2)]


def assert_agree(a, b):
    for x, y in zip(a["arrays"], b["arrays"], strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)
    assert a["history"] == [pytest.approx(row, abs=1e-5) for row in b["history"]]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return job.train(tmp_path_factory.mktemp("alone"), toys.devices())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("pair") / "run"
    return run_dir, outcomes(launch(*JOB, "all", run_dir), run_dir)


def test_two_processes_match_one_and_only_one_writes(pair, alone):
    run_dir, (first, second) = pair
    assert_agree(first, alone)
    assert first["sha"] == second["sha"]
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    assert rows == first["history"] == second["history"]


def test_timers_and_stops_are_agreed(pair):
    _, (first, second) = pair
    assert first["timed"] == second["timed"] != []
    assert first["stopped_at"] == second["stopped_at"] == 5


def test_each_process_reads_only_its_share(pair):
    _, (first, second) = pair
    assert first["read"] == [*range(8), *range(16, 24)]
    assert second["read"] == [*range(8, 16), *range(24, 32)]
    assert (first["count"], first["placed_count"]) == (32, 7)


def test_uneven_shares_finish_with_the_whole_count(pair):
    for outcome in pair[1]:
        assert [(r["step"], r["loss"], r["count"]) for r in outcome["uneven"]] == [(3, 3, 10)] * 2
        assert (outcome["own_loop"], outcome["predicted"]) == (-6.5, list(range(7)))


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
def test_mpirun_gives_the_same_bits(pair, tmp_path):
    options = ["--host", "127.0.0.1:2", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    command = ["mpirun", "-n", "2", *options, *JOB, "train", tmp_path / "run"]
    env = os.environ | ENV | {"PYTHONPATH": str(toys.ROOT)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert outcomes(done, tmp_path / "run")[0]["sha"] == pair[1][0]["sha"]


def test_a_signal_to_one_stops_both_and_other_devices_continue(alone, tmp_path):
    done = launch(*JOB, "sigterm", tmp_path / "run")
    assert done.returncode == 143, done.stderr
    assert treadle.Checkpoints(tmp_path / "run").steps() == [4, 8, 9]
    for count in (1, 8):
        run_dir = shutil.copytree(tmp_path / "run", tmp_path / str(count))
        resumed = job.train(run_dir, toys.devices(count))
        assert resumed["resumed_from"] == 9
        assert_agree(resumed, alone)


def test_a_dead_process_ends_the_job_and_a_relaunch_resumes_exactly(pair, tmp_path):
    run_dir = tmp_path / "run"
    killed, raised = launch(*JOB, "kill", run_dir), launch(*JOB, "raise", run_dir)
    assert (killed.returncode, raised.returncode) == (137, 1)
    assert "process 1 was killed by signal 9" in killed.stderr
    assert "[0] Process 0 is leaving the job: it lost another process" in killed.stderr
    assert "[1] ZeroDivisionError" in raised.stderr
    resumed, _ = outcomes(launch(*JOB, "train", run_dir), run_dir)
    assert resumed["resumed_from"] in (4, 8)
    assert (resumed["sha"], resumed["history"]) == (pair[1][0]["sha"], pair[1][0]["history"])


def test_the_launcher_labels_output_and_leaves_no_orphans(tmp_path):
    os.mkfifo(tmp_path / "held")
    reader = os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK)
    script = (
        f"exec 3>{tmp_path}/held; sleep 100 >&3 2>&3 & echo out $TREADLE_PROCESS_ID; echo err >&2"
    )
    done = launch("sh", "-c", script)
    assert sorted(done.stdout.splitlines()) == ["[1] out 1", "out 0"]
    assert sorted(done.stderr.splitlines()) == ["[0] err", "[1] err"]
    os.set_blocking(reader, True)
    assert select.select([reader], [], [], 20)[0], "a background process still holds the pipe"
    os.close(reader)
