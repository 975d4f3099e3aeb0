"""The package is on no index, so a command that installs it by name finds nothing, or a stranger's package."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BY_NAME = re.compile(r"""pip3? install\s+(?:-\S+\s+)*[\\'"]*instrlens\b""")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone, to list its files")
def test_nothing_tells_users_to_install_the_package_by_name():
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    files = [name for name in tracked if (ROOT / name).is_file()]
    assert "README.md" in files
    assert [name for name in files if BY_NAME.search((ROOT / name).read_text("utf-8", "replace"))] == []
