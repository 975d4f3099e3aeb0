"""The package is on no index, so a command that installs it by name finds nothing, or a stranger's package."""

import re
import subprocess
from pathlib import Path

import pytest

from instrlens.tables import read_toml

ROOT = Path(__file__).parents[1]
BY_NAME = re.compile(r"""pip3? install\s+(?:-\S+\s+)*[\\'"]*instrlens\b""")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone, to list its files")
def test_nothing_tells_users_to_install_the_package_by_name():
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    files = [name for name in tracked if (ROOT / name).is_file()]
    assert "README.md" in files
    assert [name for name in files if BY_NAME.search((ROOT / name).read_text("utf-8", "replace"))] == []


def test_an_error_asks_for_just_what_an_extra_holds():
    """A user who installed a wheel has no clone in which to name the extra."""
    extras = read_toml(ROOT / "pyproject.toml")["project"]["optional-dependencies"]
    source = "".join(path.read_text() for path in ROOT.glob("instrlens/**/*.py"))
    needed = {one for name in extras.keys() - {"dev", "docs"} for one in extras[name]}
    assert set(re.findall("pip install '(.*?)'", source)) == needed
