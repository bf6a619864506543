"""`zeroimpl.overlap`, `reflow` and `super_offload`: what each asks for, and when it cannot."""

import pytest

from zeroimpl.config.effects import effects
from zeroimpl.config.load import examine
from zeroimpl.config.overlap import CORES_PERC, REFLOW, SUPER_OFFLOAD, overlap_requested_by

DEEPSPEEDS_DEFAULTS = {
    "num_threads": None,
    "enable_cpu_affinity": False,
    "main_thread_cores": 3,
    "main_thread_core_type": "logical",
    "pin_main_thread": True,
    "worker_core_type": "logical",
    "bucketwise_worker_affinity": "thread",
    "bucketwise_cores_per_worker": None,
    "h2d_chunk_size_mib": 16,
    "state_update_cores": None,
    "state_update_backward_cores": None,
}
SUPER = {"super_offload": True}


def examined(device="cpu", offload=(), own=(), **zero):
    zero["offload_optimizer"] = {"device": device, "nvme_path": "swap", **dict(offload)}
    return examine({"zero_optimization": {"stage": 2, **zero}, "zeroimpl": {"overlap": dict(own)}})


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({}, None),
        ({"reflow": {}}, REFLOW),
        ({"reflow": True}, REFLOW),
        ({"reflow": {"num_threads": "auto"}}, REFLOW),
        ({"reflow": False}, None),
        ({"reflow": {"enabled": False, "num_threads": 2}}, None),
        ({"zenflow": {"enabled": False}, "reflow": {}}, REFLOW),
        ({"offload": SUPER}, SUPER_OFFLOAD),
        ({"offload": {"super_offload": False, "cpuadam_cores_perc": 0.8}}, None),
        ({"device": "none", "offload": SUPER | {"cpuadam_cores_perc": 0.9}}, None),
        ({"device": "none", "own": {"update": False}}, None),
        ({"own": {"update": True}}, "zeroimpl.overlap.update"),
    ],
)
def test_what_turns_the_overlap_on(options, key):
    config, findings = examined(**options)
    assert (overlap_requested_by(config), findings.problems, findings.warnings) == (key, [], [])


@pytest.mark.parametrize(
    ("options", "path", "cause"),
    [
        ({"reflow": {}, "own": {"update": False}}, REFLOW, "update is false"),
        ({"offload": SUPER, "own": {"update": False}}, SUPER_OFFLOAD, "update is false"),
        ({"reflow": {}, "zenflow": {}}, REFLOW, "zenflow"),
        ({"offload": SUPER, "zenflow": {}}, SUPER_OFFLOAD, "zenflow"),
        ({"reflow": {"num_threads": 2}, "own": {"threads": 3}}, f"{REFLOW}.num_threads", "threads"),
    ],
)
def test_contradictions_are_errors(options, path, cause):
    (problem,) = examined(**options)[1].problems
    assert problem.startswith(f"{path}: ") and cause in problem.removeprefix(path)


@pytest.mark.parametrize(
    ("options", "path", "cause"),
    [
        ({"device": "none", "own": {"update": True}}, "zeroimpl.overlap.update", '"none"'),
        ({"device": "none", "own": {"spare_bytes": 1e9}}, "zeroimpl.overlap.spare_bytes", '"none"'),
        ({"own": {"update": False, "threads": 2}}, "zeroimpl.overlap.threads", "is false"),
        ({"offload": {"cpuadam_cores_perc": 0.5}}, CORES_PERC, "super_offload is false"),
        (
            {"offload": SUPER | {"cpuadam_cores_perc": 0.5}, "reflow": {"main_thread_cores": 2}},
            CORES_PERC,
            "main_thread_cores",
        ),
        (
            {"reflow": {"main_thread_core_type": "physical"}},
            f"{REFLOW}.main_thread_core_type",
            "unset",
        ),
        (
            {"reflow": {"bucketwise_cores_per_worker": 2}},
            f"{REFLOW}.bucketwise_cores_per_worker",
            "spare_bytes",
        ),
    ],
)
def test_an_inactive_key_is_a_warning_and_check_gives_the_reason(options, path, cause):
    config, findings = examined(**options)
    (reason,) = (effect.inactive for effect in effects(config) if effect.path == path)
    assert cause in reason
    assert (findings.problems, findings.warnings) == ([], [f"{path}: has no effect: {reason}"])


def test_reflow_without_offload_is_one_warning():
    config, findings = examined("none", reflow={"num_threads": 2, "pin_main_thread": True})
    assert [warning.split(": ")[:2] for warning in findings.warnings] == [[REFLOW, "has no effect"]]
    assert all(effect.inactive for effect in effects(config) if effect.path.startswith(REFLOW))


def test_each_of_deepspeeds_keys_is_active_or_reported():
    reflow = {key: 2 if value is None else value for key, value in DEEPSPEEDS_DEFAULTS.items()}
    config, findings = examined("nvme", reflow=reflow)
    active = {e.path for e in effects(config) if e.path.startswith(REFLOW) and not e.inactive}
    warned = {warning.partition(": has no effect: ")[0] for warning in findings.warnings}
    assert warned == {
        f"{REFLOW}.bucketwise_worker_affinity",
        f"{REFLOW}.state_update_backward_cores",
    }
    assert active == {f"{REFLOW}.{key}" for key in reflow} - warned


@pytest.mark.parametrize("switch", [False, True])
def test_a_flag_in_place_of_the_block_is_its_update_key(switch):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    config, findings = examine({"zero_optimization": zero, "zeroimpl": {"overlap": switch}})
    assert config.zeroimpl.overlap.update is switch and not findings.problems + findings.warnings
