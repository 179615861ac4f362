"""Run Python on emulated GPUs, and with it every process that it starts.

python -m gpu_emulator NUM_GPUS PYTHON_ARGUMENT...
"""

import argparse
import fcntl
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from gpu_emulator import BUILD_VARIABLE

_ROOT = Path(__file__).resolve().parent.parent
_SOURCES = _ROOT / "gpu_emulator" / "native"
_PACKAGES = Path(sysconfig.get_path("platlib"))
_HEADERS = [_PACKAGES / name / "include" for name in ("nvidia/cu13", "nvidia/nccl", "torch")]
_LIBRARIES = {
    "libcuda.so.1": ["runtime.cpp", "driver.cpp", "nccl.cpp", "unsupported.cpp"],
    "libgenerator.so": ["generator.cpp"],
}


def build() -> Path:
    """Compile the libraries if a source has changed. Returns their folder."""
    folder = _ROOT / "build" / f"gpu-emulator-{importlib.metadata.version('torch')}"
    done = folder / "done"
    if done.exists() and all(s.stat().st_mtime < done.stat().st_mtime for s in _SOURCES.iterdir()):
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    compiler = ["g++", "-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", "-pthread"]
    compiler += [f"-isystem{headers}" for headers in _HEADERS]
    for name, sources in _LIBRARIES.items():
        output = [f"-Wl,-soname,{name}", "-o", str(folder / name)]
        # torch's library, which libgenerator.so needs, is not in the global namespace.
        if "generator.cpp" in sources:
            output += [f"-L{_PACKAGES / 'torch/lib'}", "-lc10"]
        subprocess.run([*compiler, *sources, *output], cwd=_SOURCES, check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    # torch calls the entry points of this group at the end of its import.
    (plugin := folder / "gpu_emulator-0.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: gpu_emulator\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[torch.backends]\ngpu_emulator = gpu_emulator.operators:install\n"
    )
    done.touch()
    return folder


def environment(folder: Path, num_gpus: int) -> dict[str, str]:
    defaults = {"FAKE_ABORT_SYNCS": "1", "OMP_NUM_THREADS": "1"}
    own = {
        "FAKE_GPUS": str(num_gpus),
        BUILD_VARIABLE: str(folder),
        "LD_PRELOAD": "libcuda.so.1",  # by name, since a path there cannot have a space
        "RAY_LD_PRELOAD_ON_WORKERS": "1",
    }
    for name, paths in {"LD_LIBRARY_PATH": [folder], "PYTHONPATH": [folder, _ROOT]}.items():
        own[name] = os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))
    return defaults | dict(os.environ) | own


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_emulator", description=__doc__)
    parser.add_argument("num_gpus", type=int, choices=range(1, 9))
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not all(map(Path.is_dir, [*_HEADERS, _HEADERS[0] / "crt"])):
        parser.error("it needs torch's build for CUDA 13. Run `make install-emulator`.")
    if not shutil.which("g++"):
        parser.error("it needs g++ 12 or later.")
    with open(__file__) as lock:  # against another process that builds at the same time
        fcntl.flock(lock, fcntl.LOCK_EX)
        variables = environment(build(), args.num_gpus)
    os.execve(sys.executable, [sys.executable, *args.arguments], variables)


if __name__ == "__main__":
    main()
