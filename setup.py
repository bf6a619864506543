"""Builds zeroimpl.kernels._native with ninja. Everything else is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent

BUILD_FILE = """\
cxx = {cxx}
csrc = {csrc}
python_headers = {headers}
extra_flags = {compile_flags}
include $csrc/objects.ninja

rule link
  command = $cxx $in -o $out -shared -pthread {link_flags}
  description = link $out

build native.so: link {objects}
"""


def compiler() -> str:
    return os.environ.get("CXX", "c++")


def objects() -> list[str]:
    """The objects to link: the portable ones, and the vector paths of the compiler's target."""
    target = subprocess.check_output([*shlex.split(compiler()), "-dumpmachine"], text=True)
    portable = ["bindings.o", "kernels.o", "scalar.o"]
    if target.startswith(("x86_64", "amd64")):
        return [*portable, "avx2.o", "avx512.o"]
    if target.startswith(("aarch64", "arm64")):
        return [*portable, "neon.o"]
    return portable


def build_file(directory: Path) -> str:
    """The text of build.ninja for a build in `directory`."""
    headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    python_symbols = "-undefined dynamic_lookup" if sys.platform == "darwin" else ""
    values = {
        "cxx": compiler(),
        "csrc": os.path.relpath(ROOT / "csrc", directory),
        "headers": shlex.join(headers),
        "compile_flags": os.environ.get("CXXFLAGS", ""),
        "link_flags": f"{python_symbols} {os.environ.get('LDFLAGS', '')}",
        "objects": " ".join(objects()),
    }
    return BUILD_FILE.format(**{key: text.replace("$", "$$") for key, text in values.items()})


class BuildWithNinja(build_ext):
    """Hands the whole build to ninja, in a directory that lasts, so that it is incremental."""

    def build_extension(self, ext: Extension) -> None:
        for tool in ("ninja", shlex.split(compiler())[0]):
            if shutil.which(tool) is None:
                raise SystemExit(f"Building zeroimpl needs `{tool}` on PATH; please install it.")
        directory = ROOT / "build" / f"ninja.{sysconfig.get_config_var('SOABI')}"
        if self.force:
            shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "build.ninja").write_text(build_file(directory))
        jobs = [f"-j{self.parallel}"] if self.parallel else []
        subprocess.run(["ninja", "-C", str(directory), *jobs, "native.so"], check=True)

        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.unlink(missing_ok=True)  # A running process may have the old file mapped.
        shutil.copy(directory / "native.so", destination)


setup(
    ext_modules=[Extension("zeroimpl.kernels._native", sources=["csrc/bindings.cpp"])],
    cmdclass={"build_ext": BuildWithNinja},
)
