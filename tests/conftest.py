"""The `device` fixture runs a test once on each backend that works here."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

import dropout_ext as dx  # noqa: E402
from dropout_ext import backends  # noqa: E402
from dropout_ext._core import torch_private  # noqa: E402
from dropout_ext._core.entry import forget_plans  # noqa: E402
from dropout_ext._core.layout import layout_of  # noqa: E402
from dropout_ext._ops import noise  # noqa: E402
from dropout_ext._patch import history  # noqa: E402

from .native import sanitized, standin  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if sanitized.VARIABLE in os.environ:
    sanitized.load_module(os.environ[sanitized.VARIABLE])
if standin.IS_ACTIVE:
    import torch._inductor.config

    torch._inductor.config.triton.autotune_pointwise = False  # it would time each kernel in Triton's interpreter
CPU = backends.cpu_module()
BACKENDS = ["reference", *(f"cpu-{name}" for name in CPU.supported_instruction_sets()), "triton", "cuda"]


class FailuresAtOnce:
    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_addoption(parser):
    parser.addoption("--failures-at-once", action="store_true", help="for a run that may be cut short")


def pytest_configure(config):
    if config.getoption("--failures-at-once"):
        config.pluginmanager.register(FailuresAtOnce())


def pytest_itemcollected(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if backend in ("cuda", "triton"):
        item.add_marker(pytest.mark.gpu)
    if backend == "triton":
        item.add_marker(pytest.mark.slow)


def state_of_thread():
    C = torch._C
    keys = C._dispatch_tls_local_include_set(), C._dispatch_tls_local_exclude_set()
    modes = C._get_torch_function_state(), C._len_torch_function_stack(), C._len_torch_dispatch_stack()
    return *keys, *modes, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    forget_plans()  # which may hold another test's spies
    history.forget_all()  # with one seed for all tests, a call would look like a replay
    before = state_of_thread()
    yield
    assert state_of_thread() == before  # or later tests would fail in this one's place


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    """Forces the backend, so that any other is an error, and gives the device that it takes."""
    name, _, instruction_set = backend.partition("-")
    device = torch.device("cuda", 0) if HAS_GPU and name in ("cuda", "triton") else torch.device("cpu")
    if reason := backends.why_unavailable(name, device):
        pytest.skip(f"{name} backend: {reason}")
    default = CPU.instruction_set()
    CPU.select_instruction_set(instruction_set or default)
    with dx.use_backend(name):
        yield device
    CPU.select_instruction_set(default)


@pytest.fixture
def interpreted(backend):
    """Triton's interpreter is slow, and truncates casts to bfloat16."""
    return backend == "triton" and (standin.IS_ACTIVE or not HAS_GPU)


@pytest.fixture
def skip_blocks():
    """A function that makes our CUDA kernels skip this many thread blocks, so that a test can visit a grid's end."""
    if not standin.IS_ACTIVE:
        pytest.skip("only the stand-in runtime can skip thread blocks")
    first = standin.variable("first_block")
    yield lambda count: setattr(first, "value", count)
    first.value = 0


@pytest.fixture(params=["as installed", "for CPUs only"])
def torch_build(request, monkeypatch):
    """PyTorch's CPU builds lack the function with which a Monte Carlo pass hides a tensor's memory."""
    if request.param == "for CPUs only":
        monkeypatch.setattr(torch_private, "hide_storage", None)


def spy_on_kernels(monkeypatch, find):
    monkeypatch.setattr(backends, "_find", find)
    forget_plans()


@pytest.fixture
def kernel_calls(monkeypatch):
    """The backend, the name and the arguments of each kernel that runs."""
    calls, find = [], backends._find

    def spied(operator, device, forced):
        def run(*arguments):
            calls.append((kernel.backend, operator, arguments))
            return kernel.run(*arguments)

        kernel = find(operator, device, forced)
        return kernel and kernel._replace(run=run)

    spy_on_kernels(monkeypatch, spied)
    return calls


@pytest.fixture
def launches(monkeypatch):
    """The geometry of each use of the noise kernel or its reference, which shows that our operators ran."""
    calls, find = [], backends._find

    def spied(operator, device, forced):
        def run(*arguments):
            calls.append(arguments[4])
            return kernel.run(*arguments)

        kernel = find(operator, device, forced)
        return kernel._replace(run=run) if kernel and operator.endswith("noise") else kernel

    def reference(shape, key, terms, walk):
        calls.append(layout_of(shape, *walk).geometry)
        return values(shape, key, terms, walk)

    values = noise._reference_values
    spy_on_kernels(monkeypatch, spied)
    monkeypatch.setattr(noise, "_reference_values", reference)
    return calls
