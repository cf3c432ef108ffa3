import ast
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def test_a_bare_install_of_the_wheel_is_the_client_and_names_the_extra(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert set(zipfile.ZipFile(wheel).namelist()) >= {
        "liveloop/py.typed",
        "liveloop_cli/demos/support_messages.toml",
        "liveloop_server/dashboard/static/index.html",
    }
    venv.create(tmp_path / "bare")
    python = tmp_path / "bare" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--quiet", wheel], check=True)
    subprocess.run([python, "-c", "from liveloop import Client; Client().close()"], check=True, cwd=tmp_path)
    for module, extra in (("gym", "gym"), ("image_rewards", "all")):
        result = subprocess.run(
            [python, "-c", f"import liveloop.{module}"], capture_output=True, text=True, cwd=tmp_path
        )
        assert f"install liveloop[{extra}]" in result.stderr
    for command in (["up", "--model", "any"], ["check", "--model", "any"], ["demo"]):
        result = subprocess.run(
            [python.with_name("liveloop"), *command], capture_output=True, text=True, cwd=tmp_path
        )
        assert result.returncode == 2
        assert "install liveloop[all]" in result.stderr


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_extra_named_all_declares_what_the_source_imports():
    """The tests' own requirements would hide a missing one. scripts/test-install finds indirect ones."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = settings["project"]["dependencies"] + settings["project"]["optional-dependencies"]["all"]
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}
    declared |= {"hiredis", "pydantic-core"}  # an extra of redis, and a part of pydantic
    folders = [ROOT / folder for folder in settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    imported = {
        name for folder in folders for file in folder.rglob("*.py") for name in imported_packages(file)
    }
    foreign = imported - sys.stdlib_module_names - {folder.name for folder in folders}
    providers = packages_distributions()
    missing = {
        name for name in foreign if declared.isdisjoint(map(canonicalize_name, providers.get(name, [])))
    }
    # Their absence is reported with what to install.
    assert missing == {"mlflow", "opentelemetry", "tensorboard", "vllm", "wandb"}
