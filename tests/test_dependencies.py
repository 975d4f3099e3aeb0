"""Each dependency has a floor, and `make test-lowest` runs on exactly those versions."""

import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def requirements():
    """What a user can install: the dependencies, and every extra but those of development."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    lines = list(project["dependencies"])
    for extra, needs in project["optional-dependencies"].items():
        if extra not in ("dev", "docs"):
            lines += needs
    return [Requirement(line) for line in lines]


def floor(requirement):
    return next((Version(part.version) for part in requirement.specifier if part.operator == ">="), None)


def test_every_dependency_is_a_range_with_a_floor():
    assert [str(requirement) for requirement in requirements() if floor(requirement) is None] == []


@pytest.mark.skipif(not os.environ.get("INSTRLENS_EXPECT_LOWEST"), reason="only for make test-lowest")
def test_the_installed_versions_are_the_floors():
    """A floor that another package forces higher would never be tested."""
    higher = {}
    for requirement in requirements():
        if requirement.marker is None or requirement.marker.evaluate():
            installed = Version(version(requirement.name)).public  # Without a build's label, such as "+cpu".
            if Version(installed) != floor(requirement):
                higher[str(requirement)] = installed
    assert higher == {}
