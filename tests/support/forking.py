"""Start workers and commands by forking a process that has done their slow imports.

Each is still a process of its own, with its own environment, output and exit status. Workers of
another Python, and all workers of tests that do not ask for this, start as they do in a run.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import io
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from agents import launch
from harness.cluster.settings import ONLY_LOOPBACK, QUIET
from tests.support.commands import FAKES, QUICK, TIMEOUT_S, checked, environment

_run_in_new_python = launch.run_worker
_IMPORTS = {
    "workers": "onnx onnxruntime agents.worker.entry agents.worker.passes agents.worker.steps "
    "agents.worker.backends.ort agents.worker.backends.trt",
    "commands": "harness.cli.main harness.cli.campaigns harness.run.commands "
    "harness.run.recheck results.check pyarrow.dataset ray",
}
# Libraries read these as they are imported, so a forked command can join only a loopback cluster.
_AT_IMPORT = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1", **QUIET, **ONLY_LOOPBACK}


def fork_workers(monkeypatch):
    monkeypatch.setattr(launch, "run_worker", functools.partial(run_worker, _server("workers")))


def forked_workers():
    """An environment in which an agent forks its workers, except while a fault is injected."""
    return {"TEST_FORK_SERVER": _server("workers")}


def run_folder(folder, variables):
    """Do in this process what an exported folder's run.py does."""
    import pytest

    from agents import offline

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as said:
        fork_workers(patch)
        patch.setattr(sys, "argv", ["run.py"])
        for name, value in {**variables, "TRTFLEET_CACHE": str(folder / "cache")}.items():
            patch.setenv(name, value)
        assert offline.main(folder) == 0, said.getvalue()


def run_worker(server, command, variables, log_file, timeout_s, locks, *_):
    if command[0] != sys.executable:
        return _run_in_new_python(command, variables, log_file, timeout_s, locks)
    status = _fork(server, command[1:], variables, log_file.parent, [log_file] * 2, timeout_s)
    return status, status == -signal.SIGALRM


def run_agents_worker(*order):
    """A worker that may meet a fault is the agent's own child, with its locks and its timer."""
    control = os.environ.get("FAKE_CONTROL")
    if control and any(Path(control).iterdir()):
        return _run_in_new_python(*order)
    return run_worker(os.environ["TEST_FORK_SERVER"], *order)


def run_command(*arguments, env, cwd):
    """Run `trtfleet` to its end."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("out", "err")]
        words = ["trtfleet", *map(str, arguments)]
        status = _fork(_server("commands"), words, environment(env), cwd, streams, TIMEOUT_S)
        return checked(status, *(stream.read_text() for stream in streams))


def _fork(server, *order):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(server)
        connection.sendall(f"{json.dumps(order, default=str)}\n".encode())
        return int(connection.recv(16))


@functools.cache
def _server(kind):
    folder = tempfile.mkdtemp(dir="/tmp")  # A socket's path has to be short.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/{kind}")
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, kind, str(listener.fileno())],
            cwd=Path(__file__).parents[2],
            env={**_AT_IMPORT, "PYTHONPATH": QUICK},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    return f"{folder}/{kind}"


def _serve(kind, listener):
    """Serve until standard input closes. Each order gets a process that reports on its child."""
    for name in _IMPORTS[kind].split():
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while select.select([sys.stdin, listener], [], [])[0] == [listener]:
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            order = json.loads(connection.makefile().readline())
            if child := os.fork():
                connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
                os._exit(0)
        _become(*order)
        (_worker if kind == "workers" else _command)()


def _become(arguments, variables, folder, streams, timeout_s):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    signal.setitimer(signal.ITIMER_REAL, timeout_s)
    sys.argv = arguments
    folders = variables.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = filter(None, folders)
    if str(FAKES) in folders:
        exec((FAKES / "sitecustomize.py").read_text(), {})


def _worker():
    from agents.worker.entry import main

    request = Path(sys.argv[1])
    request.write_text(json.dumps({**json.loads(request.read_text()), "parent": os.getppid()}))
    main()


def _command():
    from harness.cli.main import main

    main()


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
