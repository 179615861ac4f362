"""A warning is for an event, and never for a wrong result. These are all that the package has."""

import ast
from pathlib import Path

import distrain

EVENTS = {
    "data/stateful.py:_first_state": "a stream will resume more slowly",
    "data/stateful.py:_resume": "a stream resumes more slowly",
    "fit/saving.py:_warn_of_divergence": "weights that are not finite are saved apart",
    "fit/loop.py:run": "steps are repeated from a checkpoint",
    "fit/run_logs.py:_warn": "a logger has failed",
    "fit/saving.py:_outlast": "the store is away",
    "fit/uploads.py:_warn": "the store is away or slow",
    "runtime/supervisor.py:call_leader": "a worker has died between calls",
    "runtime/controller.py:_warn_once": "a loss or a gradient was not finite",
    "runtime/launchers/job.py:report": "a rank waits for the others",
    "runtime/launchers/local/worker_process.py:find_spec": "a local worker has imported Ray",
    "runtime/launchers/ray/cluster.py:_loopback_only": "an unknown Ray cannot be kept on loopback",
    "runtime/launchers/ray/placement.py:reserve": "workers wait for resources",
    "runtime/retries.py:_recover": "a worker was replaced",
    "runtime/stores.py:_from_workers": "a worker was lost during a save",
    "runtime/stores.py:wait": "a background save has failed",
    "runtime/supervisor.py:_plan": "a recovery needs a checkpoint",
    "runtime/supervisor.py:can_grow": "a further worker could not be started",
    "runtime/watchdog.py:update": "no worker makes progress",
    "sweeps/report/table.py:show_epoch": "a column has no metric",
    "sweeps/report/table.py:show_results": "a file is damaged, or a sweep ended with a key unread",
    "sweeps/run/commands.py:evaluate": "the best checkpoint is damaged",
    "sweeps/run/job.py:_prepare_resume": "a trial goes on from an earlier checkpoint",
    "sweeps/spec/searchers.py:conclude": "a searcher cannot be told earlier results",
    "tuning/resources.py:__init__": "the trials' device was chosen",
    "tuning/resources.py:check": "trials wait for a node",
    "tuning/shape_keys.py:_add": "PBT has found a key that it passes on from the donor",
    "tuning/trainable.py:_can_use_default_store": "a trial gathers its checkpoints",
}


def warning_functions():
    root = Path(distrain.__file__).parent
    for path in root.rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef) and any(map(warns, own_nodes(function))):
                yield f"{path.relative_to(root).as_posix()}:{function.name}"


def own_nodes(node):
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef):
            yield child
            yield from own_nodes(child)


def warns(node):
    if isinstance(node, ast.Constant):
        return str(node.value).startswith("warning: ")
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith((".warn", ".warning"))


def test_each_warning_is_a_listed_event():
    assert set(warning_functions()) == set(EVENTS)
