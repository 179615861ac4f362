"""Python runs this when it starts. In a worker of Ray, it has a fork do the work."""

import os
import sys

if "WARM_RAY" in os.environ and any(word.endswith("default_worker.py") for word in sys.argv[:1]):
    import marshal
    import socket

    link = socket.socket(socket.AF_UNIX)
    link.connect("\0" + os.environ["WARM_RAY"])
    socket.send_fds(link, [b"."], [1, 2])
    link.sendall(marshal.dumps((sys.argv, sys.path, dict(os.environ), os.getcwd())))
    os._exit(int.from_bytes(link.recv(1) or b"\1"))
