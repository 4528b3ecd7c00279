"""When the Slurm example requeues, with stand-ins for Slurm's commands and for the run."""

import json
import os
import subprocess

import pytest

from tests.launching import ROOT

STAND_INS = {
    "srun": '[[ -z $RECORD ]] || echo "$RECORD" > run.json; exit "$EXIT"',
    "scontrol": 'case $1 in requeue) touch requeued;; show) echo "JobState=$STATE";; esac',
}
FINISHED = {"status": "finished"}


def stopped(reason):
    return {"status": "stopped", "stopped_by": reason}


@pytest.mark.parametrize(
    ("earlier", "written", "state", "outcome"),
    [
        (None, FINISHED, "RUNNING", "done"),
        (None, stopped("SIGTERM"), "RUNNING", "requeued"),
        (stopped("SIGTERM"), stopped("train.stop_after_minutes"), "RUNNING", "requeued"),
        (None, stopped("SIGTERM"), "COMPLETING", "failed"),  # scancel
        (None, stopped("train.stop_at_step"), "RUNNING", "failed"),
        (None, {"status": "failed"}, "RUNNING", "failed"),
        # A job that is refused writes nothing.
        (None, None, "RUNNING", "failed"),
        (stopped("SIGTERM"), None, "RUNNING", "failed"),
        (FINISHED, None, "RUNNING", "failed"),
    ],
)
def test_only_a_run_that_was_cut_short_is_requeued(tmp_path, earlier, written, state, outcome):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    if earlier:
        (tmp_path / "run.json").write_text(json.dumps(earlier))
        os.utime(tmp_path / "run.json", (0, 0))

    environment = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "RUN_DIR": ".",
        "SLURM_NNODES": "2",
        "RECORD": json.dumps(written) if written else "",
        "EXIT": "0" if written == FINISHED else "1",
        "STATE": state,
    }
    done = subprocess.run(["bash", ROOT / "scripts/slurm.sbatch"], cwd=tmp_path, env=environment, check=False)
    found = "requeued" if (tmp_path / "requeued").exists() else "failed" if done.returncode else "done"
    assert found == outcome
