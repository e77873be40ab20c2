"""Retinue beside a team's own workflows, activities, converter and interceptors."""

import subprocess
import sys
from pathlib import Path

from support import environment


def test_from_a_project_with_its_own_workflows_and_activities_modules(temporal_server, tmp_path):
    project = Path(__file__).with_name("their_project")
    options = ["--confcutdir", project, "-p", "no:cacheprovider", "--tb=short", "--timeout=60"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "check_their_worker.py", *options],
        cwd=project,
        env=environment(ADDRESS=temporal_server.address, RETINUE_HOME=tmp_path),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    assert "6 passed" in done.stdout
