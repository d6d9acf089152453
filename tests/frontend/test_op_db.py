"""Index functions and lazy members agree with torch on the samples of its operator database."""

import os
import re
import subprocess
import sys

import pytest

IS_WHOLE = "LAZYEIN_EXAMPLES" in os.environ


@pytest.mark.timeout(3600 if IS_WHOLE else 300)
def test_samples_of_the_operator_database_agree(pytestconfig):
    pytest.importorskip("expecttest")  # which the database imports
    command = [sys.executable, "-m", "tests.support.op_db", *(["--all"] if IS_WHOLE else [])]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0, run.stdout + run.stderr
    agreed = dict(re.findall(r"(\w+): (\d+) agree", run.stdout))
    # A refusal is no disagreement, so these counts show that lazyein has not begun to refuse everything.
    assert int(agreed["in_index_function"]) > 450
    assert int(agreed["as_member"]) > 300
