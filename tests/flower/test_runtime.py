"""The example app on a real SuperLink and three SuperNodes, all on loopback."""

import contextlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fastforget as ff
from tests.measures import scores

pytest.importorskip("flwr")
pytestmark = pytest.mark.flower
EXAMPLE = Path(__file__).parents[2] / "examples/flower"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(port):
    for _ in range(240):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.25)
    raise TimeoutError("the SuperLink did not start")


@pytest.fixture
def run_app(tmp_path):
    port, processes = free_port(), []
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "FLWR_HOME": str(tmp_path),
        "PATH": path,
        "OMP_NUM_THREADS": "1",
        "NO_PROXY": "127.0.0.1",
    }
    (tmp_path / "config.toml").write_text(
        '[superlink]\ndefault = "test"\n'
        f'[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )

    def start(program, port, *arguments):
        command = [program, "--insecure", "--host", "127.0.0.1", "--port", str(port), *arguments]
        with (tmp_path / f"{port}.log").open("w") as log:
            processes.append(
                subprocess.Popen(
                    command,
                    env=environment,
                    cwd=tmp_path,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            )

    def run():
        command = [
            "flwr",
            "run",
            EXAMPLE,
            "test",
            "--stream",
            "--run-config",
            f"out='{tmp_path / 'out'}'",
        ]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
        return done.stdout + done.stderr

    try:
        start("flower-superlink", port)
        wait_for(port)
        for number in range(3):
            start(
                "flower-supernode",
                free_port(),
                "--superlink",
                f"127.0.0.1:{port}",
                "--node-config",
                f"partition-id={number}",
            )
        yield run
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def test_the_example_matches_one_process_and_a_second_run_is_harmless(run_app, tmp_path):
    task, out = runpy.run_path(EXAMPLE / "forgetful/task.py"), tmp_path / "out"
    log = run_app()
    assert "verdict: passed" in log, log
    original, found = task["make_model"](), torch.load(out / "unlearned.pt")
    original.load_state_dict(torch.load(out / "original.pt"))
    local = (
        ff.Federation(original, [task["client_data"](number) for number in range(3)])
        .forget(clients=[0])
        .model
    )
    torch.testing.assert_close(found, local.state_dict(), atol=1e-3, rtol=0)
    attacks = [
        scores(model, task["test_data"](), task["TRIGGER"]).attack for model in (original, local)
    ]
    assert attacks[0] > 85 and attacks[1] < 10

    assert "verdict: passed" in run_app()
    torch.testing.assert_close(torch.load(out / "unlearned.pt"), found, atol=0, rtol=0)
