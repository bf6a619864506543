"""Builds the native modules with ninja. Everything else is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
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
  command = $cxx $in -o $out -shared -pthread {link_flags} $libraries
  description = link $out

build zeroimpl.kernels._native.so: link {objects}
build zeroimpl.aio._native.so: link aio/engine.o aio/thread_queue.o aio/bindings.o
build zeroimpl.aio._libaio.so: link aio/libaio_module.o aio/libaio_queue.o
  libraries = -laio
"""

LIBAIO_PROBE = """\
#include <libaio.h>
int main() { io_context_t context = 0; return io_setup(1, &context); }
"""


def compiler() -> str:
    return os.environ.get("CXX", "c++")


def objects() -> list[str]:
    """The kernels' objects: the portable ones, and the vector paths of the compiler's target."""
    target = subprocess.check_output([*shlex.split(compiler()), "-dumpmachine"], text=True)
    portable = ["bindings.o", "kernels.o", "scalar.o"]
    if target.startswith(("x86_64", "amd64")):
        return [*portable, "avx2.o", "avx512.o"]
    if target.startswith(("aarch64", "arm64")):
        return [*portable, "neon.o"]
    return portable


def has_libaio() -> bool:
    """Whether a program that uses libaio compiles and links."""
    flags = shlex.split(f"{os.environ.get('CXXFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
    with tempfile.TemporaryDirectory() as directory:
        (source := Path(directory, "probe.cpp")).write_text(LIBAIO_PROBE)
        command = [*shlex.split(compiler()), source, "-o", source.with_suffix(""), *flags, "-laio"]
        try:
            return subprocess.run(command, capture_output=True).returncode == 0
        except OSError:
            return False  # There is no compiler, which the build will say.


def extensions() -> list[Extension]:
    sources = {
        "zeroimpl.kernels._native": "csrc/bindings.cpp",
        "zeroimpl.aio._native": "csrc/aio/bindings.cpp",
    }
    if has_libaio():
        sources["zeroimpl.aio._libaio"] = "csrc/aio/libaio_module.cpp"
    else:
        print(
            "libaio was not found, so zeroimpl will swap on threads. On Linux, install libaio-dev "
            "(or libaio-devel) and build again.",
            file=sys.stderr,
        )
    return [Extension(name, sources=[source]) for name, source in sources.items()]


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

    def build_extensions(self) -> None:
        for tool in ("ninja", shlex.split(compiler())[0]):
            if shutil.which(tool) is None:
                raise SystemExit(f"Building zeroimpl needs `{tool}` on PATH; please install it.")
        directory = ROOT / "build" / f"ninja.{sysconfig.get_config_var('SOABI')}"
        if self.force:
            shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "build.ninja").write_text(build_file(directory))
        jobs = [f"-j{self.parallel}"] if self.parallel else []
        targets = [f"{extension.name}.so" for extension in self.extensions]
        subprocess.run(["ninja", "-C", str(directory), *jobs, *targets], check=True)

        for extension, target in zip(self.extensions, targets, strict=True):
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.unlink(missing_ok=True)  # A running process may have the old file mapped.
            shutil.copy(directory / target, destination)


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildWithNinja})
