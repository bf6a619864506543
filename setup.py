"""Builds the native modules with ninja. Everything else is in pyproject.toml."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent

BUILD_FILE = """\
cxx = {cxx}
csrc = {csrc}
python_headers = {headers}
extra_flags = {compile_flags}
nvcc = {nvcc}
gpu_code = {gpu_code}
include $csrc/objects.ninja

rule link
  command = $cxx $in -o $out -shared -pthread {link_flags} $libraries
  description = link $out

build zeroimpl.kernels._native.so: link {objects}
build zeroimpl.aio._native.so: link aio/engine.o aio/thread_queue.o aio/bindings.o
build zeroimpl.aio._libaio.so: link aio/libaio_module.o aio/libaio_queue.o
  libraries = -laio
build zeroimpl.kernels._cuda.so: link cuda/kernels.o cuda/bindings.o
  libraries = {cuda_libraries} -lcudart_static -ldl -lrt -Wl,--exclude-libs,ALL
build cuda/absent.so: link cuda/absent.o
"""

CUDA_MODULE = "zeroimpl.kernels._cuda"
CUDA_ARCHS = "80,90,100"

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


class NoCuda(Exception):
    """Why the CUDA kernels are not built, in words that follow "because"."""


class Cuda(NamedTuple):
    """The words that the CUDA kernels add to the build's commands."""

    nvcc: str = ""
    gpu_code: str = ""
    cuda_libraries: str = ""


def wanted_architectures() -> list[int]:
    text = os.environ.get("ZEROIMPL_CUDA_ARCHS") or CUDA_ARCHS
    if text == "none":
        raise NoCuda("ZEROIMPL_CUDA_ARCHS was `none`")
    if not re.fullmatch(r"\d{2,3}(,\d{2,3})*", text):
        raise SystemExit(
            f"ZEROIMPL_CUDA_ARCHS must be `none` or a list such as `{CUDA_ARCHS}`, not `{text}`."
        )
    return sorted(set(map(int, text.split(","))))


def find_nvcc() -> str:
    home = [f"{os.environ['CUDA_HOME']}/bin/nvcc"] if os.environ.get("CUDA_HOME") else []
    for candidate in (*home, "nvcc", "/usr/local/cuda/bin/nvcc"):
        if nvcc := shutil.which(candidate):
            return os.path.abspath(nvcc)
    raise NoCuda("nvcc was not found in $CUDA_HOME/bin, on PATH or in /usr/local/cuda/bin")


def cuda_step(name: str, *command: str) -> str:
    """Return the output of a command whose failure costs only the CUDA kernels."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise NoCuda(f"{name} failed ({error})") from error
    output = result.stdout + result.stderr
    if result.returncode:
        lines = output.strip().splitlines() or [f"exit status {result.returncode}"]
        errors = (line for line in lines if re.search(r"(error|fatal)\s*:|cannot find", line))
        raise NoCuda(f"{name} failed ({next(errors, lines[-1]).strip()})")
    return output


def configure_cuda() -> Cuda:
    wanted, nvcc = wanted_architectures(), find_nvcc()
    known = cuda_step(nvcc, nvcc, "--list-gpu-code").split()
    architectures = [number for number in wanted if f"sm_{number}" in known]
    unknown = ", ".join(f"sm_{number}" for number in wanted if number not in architectures)
    if not architectures:
        raise NoCuda(f"{nvcc} cannot compile for {unknown}")
    if unknown:
        print(f"{nvcc} cannot compile for {unknown}; building the rest.", file=sys.stderr)

    # The kernels use nothing of the newer architectures, so one PTX is the source of them all.
    ptx = f"compute_{architectures[0]}"
    codes = ",".join([ptx, *(f"sm_{number}" for number in architectures)])
    settings = cuda_step(nvcc, nvcc, "--dryrun", "kernels.o")
    folders = re.findall(r'-L([^"\s]+)', settings)
    folders += [f"{top}/lib" for top in re.findall(r"\bTOP=(.+)", settings)]  # as pip lays it out
    libraries = shlex.join(f"-L{folder}" for folder in dict.fromkeys(folders))
    return Cuda(shlex.quote(nvcc), f"-arch={ptx} -code={codes}", libraries)


def extensions() -> list[Extension]:
    sources = {
        "zeroimpl.kernels._native": "csrc/bindings.cpp",
        CUDA_MODULE: "csrc/cuda/bindings.cpp",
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


def build_file(directory: Path, cuda: Cuda) -> str:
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
        **cuda._asdict(),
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
        ninja = ["ninja", "-C", str(directory), *([f"-j{self.parallel}"] if self.parallel else [])]
        targets = {extension.name: f"{extension.name}.so" for extension in self.extensions}

        try:
            (directory / "build.ninja").write_text(build_file(directory, configure_cuda()))
            if subprocess.run([*ninja, *targets.values()]).returncode:  # Was it nvcc's part?
                cuda_step("compiling them", *ninja, "-j1", targets[CUDA_MODULE])
        except NoCuda as reason:
            print(f"zeroimpl is built without its CUDA kernels: {reason}.", file=sys.stderr)
            (directory / "build.ninja").write_text(build_file(directory, Cuda()))
            (directory / "reason.inc").write_text(", ".join(map(str, str(reason).encode())))
            targets[CUDA_MODULE] = "cuda/absent.so"
        subprocess.run([*ninja, *targets.values()], check=True)

        for name, target in targets.items():
            destination = Path(self.get_ext_fullpath(name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.unlink(missing_ok=True)  # A running process may have the old file mapped.
            shutil.copy(directory / target, destination)


if __name__ == "__main__":
    setup(ext_modules=extensions(), cmdclass={"build_ext": BuildWithNinja})
