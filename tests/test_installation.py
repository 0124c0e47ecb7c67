"""The package as users get it: built from git, and run outside the checkout."""

import json
import os
import subprocess
import sys

import pytest

from support.paths import ROOT

pytestmark = pytest.mark.heavy
PIP = [sys.executable, "-m", "pip", "--quiet", "--no-cache-dir"]


@pytest.mark.parametrize("way", ["wheel", "no compiler"])
def test_installed_package_runs_the_demo(tmp_path, way):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    source, environment = f"git+{ROOT.as_uri()}", dict(os.environ)
    if way == "no compiler":
        environment["CC"] = str(tmp_path / "no-such-compiler")
    if way == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
        (source,) = tmp_path.glob("*-abi3-*.whl")
    target = tmp_path / "site"
    subprocess.run(
        [*PIP, "install", "--no-deps", "--target", target, source], check=True, env=environment
    )

    done = subprocess.run(
        [sys.executable, "-m", "trainprobe", "demo", "--json", "-o", "runs"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(target)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["culprit"]["file"].startswith(str(target))
    assert ("slow" in done.stderr) == (way == "no compiler")
