"""What each launcher's variables lead to. Nothing here connects to anything."""

import pytest

from treadle import TreadleError
from treadle.parallel._cluster import cluster_arguments


def arguments(**env):
    return cluster_arguments(env, None, None, None)


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"SLURM_NTASKS": "8"},
        {"SLURM_STEP_NUM_TASKS": "1"},
        {"OMPI_COMM_WORLD_SIZE": "1"},
        {"TPU_WORKER_HOSTNAMES": "localhost"},
        {"KUBERNETES_SERVICE_HOST": "example"},
        {"SLURM_STEP_NUM_TASKS": "8", "TREADLE_CLUSTER": "none"},
    ],
)
def test_a_single_process_detects_nothing(env):
    assert arguments(**env) is None


@pytest.mark.parametrize(
    ("env", "method"),
    [
        ({"SLURM_STEP_NUM_TASKS": "8"}, "slurm"),
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "ompi"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "gketpu"),
        ({"TREADLE_CLUSTER": "k8s"}, "k8s"),
    ],
)
def test_a_method_is_named_only_when_its_variables_show_several_processes(env, method):
    assert arguments(**env) == {"cluster_detection_method": method}


def test_a_job_on_one_machine_stays_on_loopback_with_detection_off():
    found = arguments(
        OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_LOCAL_SIZE="2", OMPI_COMM_WORLD_RANK="1"
    )
    assert found["coordinator_bind_address"] == found["coordinator_address"]
    assert found["coordinator_address"].startswith("127.0.0.1:")
    assert (found["process_id"], found["cluster_detection_method"]) == (1, "deactivate")


@pytest.mark.parametrize("given", [("127.0.0.1", 2, 0), ("127.0.0.1:1", 2, 2), (None, 2, 0)])
def test_incomplete_flags_are_refused(given):
    with pytest.raises(TreadleError, match="host:port"):
        cluster_arguments({}, *given)
