"""Fork the workers of the tests' shared Ray from a process that has imported torch.

Each would take four seconds to import it. Ray still starts a process for each worker, in which
``site/sitecustomize.py`` asks for the fork, and which lasts as long as the fork does. Scripts that
start their own Ray get ordinary workers, and so do all tests if COLD_RAY is set.
"""

import contextlib
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

from tests.scripts import ROOT


@contextlib.contextmanager
def serving():
    """Yields the variables to start Ray with."""
    if os.environ.get("COLD_RAY"):
        yield {}
        return
    address = f"warm-ray-{uuid.uuid4().hex}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{address}")
        listener.listen(64)
        server = subprocess.Popen(
            [sys.executable, "-u", "-m", "tests.warm_ray.server", str(listener.fileno())],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,  # it ends when this closes
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    paths = [str(Path(__file__).parent / "site"), os.environ.get("PYTHONPATH")]
    with server:
        yield {"WARM_RAY": address, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
