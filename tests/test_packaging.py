"""The package builds completely, and an installed copy runs away from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

ROOT = Path(__file__).parents[1]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
IS_CHECKOUT = (ROOT / ".git").exists() and shutil.which("git") is not None
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


def run(*command, cwd):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_files(root):
    """The path in a wheel of each file that belongs to the package."""
    return sorted(
        Path(*package.split("."), Path(folder).relative_to(root / top), name).as_posix()
        for package, top in SETUPTOOLS["package-dir"].items()
        for folder, _, names in os.walk(root / top)
        for name in names
        if Path(folder).name != "__pycache__" and not name.startswith(".")
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the tracked files as they are now, so that building leaves the checkout alone."""
    copy = tmp_path_factory.mktemp("source")
    if not IS_CHECKOUT:
        junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
        return shutil.copytree(ROOT, copy, symlinks=True, ignore=junk, dirs_exist_ok=True)
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    copy = shutil.copytree(source, tmp_path_factory.mktemp("build") / "source", symlinks=True)
    # By way of a source distribution, as a release is built.
    run(sys.executable, "-m", "build", "--no-isolation", cwd=copy)
    (built,) = (copy / "dist").glob("*.whl")
    return built


def install_and_run_the_town(requirement, folder):
    """Install into a new environment that borrows this one's dependencies, but not its townsim.

    The run is then served, since the page's files must have been installed too.
    """
    prefix = folder / "env"
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    # Folders named in a .pth file come last on the path, and their own .pth files are not run.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = prefix / "bin" / "python"
    install = ["install", "--ignore-installed", "--no-compile", *OFFLINE, requirement]
    run(python, "-m", "pip", *install, cwd=folder)

    where = "import townsim.worlds.town as town; print(town.__file__)"
    assert Path(run(python, "-c", where, cwd=folder).strip()).is_relative_to(packages)
    arguments = ["run", "town", "--agents", "3", "--ticks", "2", "--backend", "process", "--json"]
    result = json.loads(run(prefix / "bin" / "townsim", *arguments, cwd=folder))
    command = [prefix / "bin" / "townsim", "serve", result["run_file"], "--json"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            with build_opener(ProxyHandler({})).open(url, timeout=60) as page:
                assert b"Fork from here" in page.read()
        finally:
            server.kill()
    return result


def test_the_package_list_is_complete():
    modules = [Path(name) for name in package_files(ROOT) if name.endswith(".py")]
    assert sorted(SETUPTOOLS["packages"]) == sorted({".".join(m.parent.parts) for m in modules})


def test_the_wheel_holds_every_file_once_and_only_under_townsim(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert sorted(names) == package_files(source)
    assert {"townsim/py.typed", "townsim/agents/__init__.py"} <= set(names)
    assert {name.partition("/")[0] for name in names} == {"townsim"}


def test_the_wheel_runs_the_town_outside_the_checkout(wheel, tmp_path):
    result = install_and_run_the_town(wheel, tmp_path)
    assert (result["status"], result["agents"], result["ticks"]) == ("finished", 3, 2)


@pytest.mark.skipif(not IS_CHECKOUT, reason="this tree is not a git checkout")
def test_an_install_from_a_git_url_runs_the_town_outside_the_checkout(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository", symlinks=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", cwd=repository)
    run(*git, "add", "--force", ".", cwd=repository)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=copy", cwd=repository)

    result = install_and_run_the_town(f"git+{repository.as_uri()}", tmp_path)
    assert (result["status"], result["agents"], result["ticks"]) == ("finished", 3, 2)
