import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def test_all_that_users_install_has_an_upper_bound():
    extras = [lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"]
    required = [Requirement(line) for lines in (PROJECT["dependencies"], *extras) for line in lines]
    unbounded = [r.name for r in required if not {"<", "=="} & {s.operator for s in r.specifier}]
    assert set(unbounded) <= {"tiletune"}
