import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_soak_answers_everything_leaks_nothing_and_logs_nothing(tiny_folder):
    script = Path(__file__).parents[2] / "bench" / "server.py"
    arguments = [sys.executable, script, "soak", "--model", tiny_folder, "--threads", "1"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stderr.splitlines()] == ["Serving"], done.stderr
