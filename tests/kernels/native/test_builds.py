"""The slow tier's builds: with sanitizers, as a wheel, from a git URL and with no compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REAL_MODEL

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


def run(*command, cwd=ROOT, **environment):
    done = subprocess.run(
        [str(word) for word in command], cwd=cwd, env=os.environ | environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def test_the_kernels_pass_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    run("cmake", "-S", ROOT, "-B", tmp_path, "-DFOREDRAFT_SANITIZE=ON", "-DCMAKE_CXX_COMPILER=g++")
    run("cmake", "--build", tmp_path, "--parallel", "2")
    runtimes = [run("g++", f"-print-file-name={name}.so").stdout.strip() for name in ("libasan", "libstdc++")]
    environment = {
        "FOREDRAFT_LIBRARY": str(tmp_path / "libforedraft.so"),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit
    }
    loaded = "from foredraft.kernels.native.library import library; print(library()._name)"
    assert str(tmp_path) in run(sys.executable, "-c", loaded, **environment).stdout
    run(sys.executable, "-m", "pytest", "-sqx", "-m", "not slow and not real", Path(__file__).parent, **environment)


def installed(folder, requirement, *arguments, **environment):
    """Install into a folder of its own, and run its `foredraft generate` from there."""
    site = folder / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement, cwd=folder, **environment)
    # -S keeps an editable install of the checkout from taking over the import.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if entry.endswith("site-packages"))])
    return run(sys.executable, "-S", site / "bin/foredraft", "generate", *arguments, cwd=folder, PYTHONPATH=path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_command_runs_when_installed_outside_the_checkout(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    done = installed(
        tmp_path, requirement, "Explain speculative decoding.", "--model", REAL_MODEL.replace("135M", "360M")
    )
    assert "decoding" in done.stdout and "native" in done.stderr.splitlines()[-1]


def test_without_a_compiler_it_installs_and_says_once_that_it_uses_transformers(tmp_path, tiny_folder):
    done = installed(
        tmp_path,
        ROOT,
        "Hi",
        "--model",
        tiny_folder,
        "--draft",
        f"model:{tiny_folder}",
        "--json",
        CXX="/no/such/compiler",
    )
    assert json.loads(done.stdout)["backend"] == "transformers"
    assert done.stderr.count("C++ compiler") == 1
