"""A later trainer's workers find installed libraries imported, and cannot tell otherwise."""

import importlib
import os
import random
import shutil
import sys
import textwrap
import uuid

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from distrain.runtime.launchers.local import fork_server, launcher
from tests import parts
from tests.parts import assert_same


@pytest.fixture(scope="module", autouse=True)
def _own_server():
    """So that the server of the other tests keeps its imports."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fork_server, "_servers", {})
        yield
        for server in fork_server._servers.values():
            server.stop()


class Library:
    """A module that notes which process has imported it."""

    def __init__(self, folder, code=""):
        self.name = f"library_{uuid.uuid4().hex}"
        self.path = folder / f"{self.name}.py"
        self.write(code)

    def write(self, code):
        self.path.write_text(f"import os\nIMPORTED_BY = os.getpid()\n{textwrap.dedent(code)}")


def importing(*libraries):
    """The keyword for a creator that imports them."""
    names = [library.name for library in libraries]

    def loss_creator(config):
        for name in names:
            importlib.import_module(name)
        return torch.nn.CrossEntropyLoss()

    return {"loss_creator": loss_creator}


@pytest.fixture
def site(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python misses an edit within a second
    return folder


@pytest.fixture
def look(make_trainer):
    """Whether a new trainer's worker has found a library imported, and the library's ``VALUE``."""

    def look(library, **keywords):
        name = library.name

        def read():
            module = importlib.import_module(name)
            return os.getpid() != module.IMPORTED_BY, getattr(module, "VALUE", None)

        with make_trainer(launcher="local", **importing(library), **keywords) as trainer:
            return trainer.apply_all_workers(read)[0]

    return look


def test_a_library_is_imported_once_and_keeps_nothing_of_a_trainer(site, look, make_trainer):
    library = Library(site, "VALUE = []\nos.environ.setdefault('SET_BY_LIBRARY', 'yes')")
    name, only_looked_up = library.name, Library(site)

    def use():
        (module := importlib.import_module(name)).VALUE.append(1)
        return module.IMPORTED_BY, module.VALUE, os.environ["SET_BY_LIBRARY"]

    keywords = importing(library) | {
        "initialization_hook": lambda: importlib.util.find_spec(only_looked_up.name)
    }
    first, *later = [
        make_trainer(num_workers=2, **keywords).apply_all_workers(use) for _ in range(3)
    ]
    assert first[0][0] != first[1][0] and first[0][1:] == ([1], "yes")
    assert later == [[(later[0][0][0], [1], "yes")] * 2] * 2
    assert look(only_looked_up) == (False, None)


def test_the_users_module_is_read_anew_and_the_library_that_it_imports_is_not(site, look):
    library = Library(site)
    own = Library(site.parent, f"import {library.name}\nVALUE = 1")
    assert look(own) == (False, 1)
    own.write("VALUE = 2")
    assert look(own) == (False, 2)
    assert look(library) == (True, None)


def test_an_optional_import_that_fails_costs_a_library_nothing(site, look):
    optional = Library(site, "import colorsys, only_on_windows")
    code = f"""
        with open(__file__ + ".log", "a") as log:
            log.write("x")
        try:
            import {optional.name}
        except ImportError:
            VALUE = "without"
        """
    library = Library(site, code)
    (log := site / f"{library.name}.py.log").touch()
    assert [look(library), look(library)] == [(False, "without"), (True, "without")]
    assert log.read_text() == "xx"  # by the first worker, and once for all later ones


@pytest.mark.parametrize("change", ["upgrade", "install", "shadow", "variable", "any variable"])
def test_a_library_is_imported_anew_if_that_would_differ(site, look, monkeypatch, change):
    extra = f"extra_{uuid.uuid4().hex}"
    code = {
        "install": f"import importlib.util\nVALUE = importlib.util.find_spec('{extra}') and 'new'",
        "any variable": "VALUE = os.environ.copy().get('LIBRARY_MODE')",
    }
    library = Library(site, code.get(change, "VALUE = os.getenv('LIBRARY_MODE')"))
    assert [look(library), look(library)] == [(False, None), (True, None)]
    if change == "install":
        (site / f"{extra}.py").touch()
    elif "variable" in change:
        monkeypatch.setenv("LIBRARY_MODE", "new")
    else:
        library.path = library.path if change == "upgrade" else site.parent / library.path.name
        library.write("VALUE = 'new'")
    assert [look(library), look(library)] == [(False, "new"), (change != "shadow", "new")]


def test_a_library_is_imported_under_the_scripts_flags_and_in_its_directory(
    site, look, monkeypatch, request
):
    library = Library(site, "import torch\nVALUE = torch.ones(1).dtype, os.getcwd()")
    look(library)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert look(library) == (False, (torch.float64, os.getcwd()))
    monkeypatch.chdir(site)
    for is_imported in (False, True):
        assert look(library) == (is_imported, (torch.float64, str(site)))


def test_a_librarys_own_generator_is_each_workers_own_unless_it_is_seeded(site, make_trainer):
    library = Library(site, "import random\nfree, fixed = random.Random(), random.Random(3)")
    name = library.name

    def draw():
        module = sys.modules[name]
        return module.IMPORTED_BY, module.free.random(), module.fixed.random()

    make_trainer(launcher="local", **importing(library))
    draws = make_trainer(num_workers=2, **importing(library)).apply_all_workers(draw)
    importers, free, fixed = map(set, zip(*draws, strict=True))
    assert (len(importers), len(free), fixed) == (1, 2, {random.Random(3).random()})


def test_what_is_imported_after_the_start_may_always_be_prepared_for(site, make_trainer):
    name = Library(site, "VALUE = os.getenv('LIBRARY_MODE')").name

    def late():
        os.environ["LIBRARY_MODE"] = "late"
        return importlib.import_module(name).VALUE

    assert [make_trainer(launcher="local").apply_all_workers(late) for _ in "12"] == [["late"]] * 2


def test_a_variable_counts_if_compiled_code_names_it(site, look, monkeypatch):
    (package := site / f"compiled_{uuid.uuid4().hex}").mkdir()
    (package / "__init__.py").touch()
    extension = importlib.import_module("numpy.fft._pocketfft_umath").__file__
    with open(shutil.copy(extension, package), "ab") as file:
        file.write(b"READ_BY_GETENV\0")
    library = Library(site, f"import {package.name}._pocketfft_umath")
    look(library)
    monkeypatch.setenv("READ_BY_NOBODY", "1")
    assert look(library) == (True, None)
    monkeypatch.setattr(launcher, "_code_that_patches", set())
    assert look(library, initialization_hook=lambda: os.environ.update(READ_BY_GETENV="1")) == (
        False,
        None,
    )
    monkeypatch.setenv("READ_BY_GETENV", "1")
    assert look(library) == (False, None)


@pytest.mark.parametrize(
    "code",
    [
        "import threading, time\nthreading.Thread(target=time.sleep, args=[600]).start()",
        "import torch\ntorch.set_num_threads(2)\ntorch.ones(10**6).sin()\ntorch.set_num_threads(1)",
        "log = open(__file__)",
        "import torch\ntorch.rand(1)",
        "import numpy\nnumpy.random.rand()",
        "import torch\ntorch.set_default_dtype(torch.float64)",
        "import torch\ntorch.nn.Linear.reset_parameters = lambda self: None",
        "import torch\nassert torch.distributed.is_initialized()",
        "import torch\ntorch.distributed.is_initialized() or os.abort()",
        "import {own}",
        "import numpy\ngenerator = numpy.random.default_rng()",
        "import torch\ntorch.Tensor.sinh = lambda self: 0",
        "import numpy\nnumpy.lib.format.BUFFER_SIZE = 1",
        "os.environ['HOME'] = '/elsewhere'",
        "import torch\nweight = torch.nn.Parameter(torch.ones(1))",
    ],
    ids=[
        *("thread", "OpenMP", "file", "torch", "numpy", "dtype", "patch", "raises", "crashes"),
        *("own", "rng", "method", "setting", "override", "weights"),
    ],
)
def test_an_import_that_does_more_than_define_is_left_to_each_worker(site, look, code):
    harmless, own = Library(site), Library(site.parent)
    first = f"import {harmless.name} as part\nVALUE = part.IMPORTED_BY != os.getpid()\n"
    library = Library(site, first + code.format(own=own.name))
    assert look(library) == (False, False)
    assert look(library) == (False, True)  # its harmless part is there


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        *[(kind, "model_creator") for kind in ("variable", "function", "base class")],
        *[(kind, "initialization_hook") for kind in ("variable", "constant", "stub")],
    ],
)
def test_what_code_does_before_its_import_reaches_the_library(site, look, monkeypatch, kind, place):
    monkeypatch.setattr(launcher, "_code_that_patches", set())
    source = Library(site, "LIMIT = 1\ndef make(): return 1\nclass Base: size = 1")
    library = Library(
        site,
        f"""
        import {source.name} as source
        from {source.name} import LIMIT, make as build
        class Own(source.Base): pass
        VALUE = int(os.getenv("LIBRARY_SCALE", 1)) * LIMIT * build() * Own.size
        """,
    )
    source_name, name = source.name, library.name

    def prepare():
        module = importlib.import_module(source_name)
        if kind == "variable":
            os.environ["LIBRARY_SCALE"] = "2"
        elif kind == "stub":
            stub = sys.modules[source_name] = type(module)(source_name)
            vars(stub).update(LIMIT=2, make=module.make, Base=module.Base)
        elif kind == "base class":
            module.Base = type("Base", (), {"size": 2})
        else:
            vars(module).update({"LIMIT": 2} if kind == "constant" else {"make": lambda: 2})
        importlib.import_module(name)

    def model_creator(config):
        prepare()
        return parts.model_creator(config)

    assert look(library) == (False, 1)
    assert look(library, **{place: prepare if "hook" in place else model_creator}) == (False, 2)
    assert look(library) == (True, 1)


def test_bits_do_not_depend_on_whether_an_import_that_draws_has_happened(site, make_trainer):
    name = Library(site, "import random, torch\nrandom.random(), torch.rand(1)").name

    def data_creator(config):
        importlib.import_module(name)
        chosen = random.sample(range(101), 12) + torch.randperm(101)[:12].tolist()
        return DataLoader(Subset(parts.dataset(101), chosen), 12)

    def weights(kind):
        with make_trainer(data_creator=data_creator, launcher=kind) as trainer:
            trainer.train()
            return trainer.state_dict()["models"]

    first, *others = map(weights, ["local", "local", "auto", "auto"])
    for other in others:
        assert_same(other, first)
