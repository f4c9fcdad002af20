import io
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensord_drivers import InvalidModelError, RunFailedError, UnsupportedModelError
from tests.support.drivers import Bound, assert_same, compile_model, open_driver, run_once
from tests.support.subjects import dense, sample, torch_dense, torch_file

torch = pytest.importorskip("torch")

X = np.float32([1, 2])


@pytest.fixture
def driver():
    return open_driver("torch")


class Accumulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x).clone()


class Doubler(torch.nn.Module):
    def forward(self, x):
        return x.mul_(2) + 1


class Structured(torch.nn.Module):
    def forward(self, pair, times: int, *, mask):
        return {"sum": (pair[0] + pair[1]) * times, "where": mask.nonzero()}


class Ranker(torch.nn.Module):
    def forward(self, x):
        return x.argmax()


class Nested(torch.nn.Module):
    def forward(self, x):
        return x + 1, (x.dim(), x + 2, x + 3)


class Listed(torch.nn.Module):
    def forward(self, x):
        return [x + 1, x + 2]


@pytest.mark.parametrize("how", ["export", "trace", "script"])
def test_each_instance_has_its_own_state(driver, how):
    program = compile_model(driver, torch_file(Accumulator(), torch.zeros(2), how=how))
    assert program.stateful
    first, second = (Bound(program.instantiate(0), program.signatures[0], [X]) for _ in range(2))
    program.cost(0, [(2,)])
    assert_same([bound.run()[0] for bound in (first, first, second, first)], [n * X for n in (1, 2, 1, 3)])


@pytest.mark.parametrize("how", ["export", "trace", "script"])
def test_a_module_that_writes_to_its_input_gets_a_copy(driver, how):
    program = compile_model(driver, torch_file(Doubler(), torch.zeros(2), how=how))
    assert not program.signatures[0].inputs[0].zero_copy
    bound = Bound(program.instantiate(0), program.signatures[0], [X])
    assert_same(bound.run() + bound.run() + bound.inputs, [2 * X + 1, 2 * X + 1, X])


def test_nested_and_keyword_arguments_become_ports(driver):
    model = torch_file(
        Structured(), (torch.zeros(2), torch.ones(2)), 3, kwargs={"mask": torch.ones(3).bool()}
    )
    program = compile_model(driver, model)
    [signature] = program.signatures
    assert [port.name for port in signature.inputs] == ["pair_0", "pair_1", "mask"]
    assert [port.shape for port in signature.outputs] == [(2,), (-1, 1)]
    assert_same(run_once(program, X, 2 * X, np.array([True, False, True])), [9 * X, np.int64([[0], [2]])])


def test_a_scripted_module_does_not_pass_integers_off_as_floats(driver):
    with pytest.raises(RunFailedError, match="trace or export"):
        run_once(compile_model(driver, torch_file(Ranker(), how="script")), X)


def test_a_scripted_module_has_an_output_for_each_tensor_that_it_declares(driver, capfd):
    program = compile_model(driver, torch_file(Nested(), how="script"))
    assert_same(run_once(program, X, room=64), [X + 1, X + 2, X + 3])
    assert "restore shapes" not in capfd.readouterr().err
    with pytest.raises(UnsupportedModelError, match=r"List\[Tensor\].*trace or export"):
        compile_model(driver, torch_file(Listed(), how="script"))


def test_a_checkpoint_is_refused_with_advice(driver):
    file = io.BytesIO()
    torch.save(Accumulator().state_dict(), file)
    with pytest.raises(InvalidModelError, match=r"torch\.export\.save"):
        compile_model(driver, file.getvalue())


@pytest.mark.parametrize("mode", ["default", "reduce_overhead", "max_autotune"])
def test_compile_mode_is_that_of_torch_compile(driver, mode, monkeypatch):
    modes = []
    monkeypatch.setattr(
        torch, "compile", lambda module, mode: modes.append(mode) or (lambda x: module(x) + 1)
    )
    program = compile_model(driver, torch_dense(), compile_mode=mode)
    x = sample(0, "float32", 2)
    assert_same(run_once(program, x), [dense(x) + 1])
    assert modes == [mode.replace("_", "-")] and not program.warnings


def test_a_failure_of_torch_compile_is_a_warning(driver, monkeypatch):
    def broken(x):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda module, mode: broken)
    program = compile_model(driver, torch_dense(), compile_mode="default")
    assert "runs eagerly: no C++ compiler" in program.warnings[0]
    x = sample(0, "float32", 2)
    assert_same(run_once(program, x), [dense(x)])


@pytest.mark.system
@pytest.mark.timeout(300)
def test_torch_compile_really_builds_and_runs(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    program = compile_model(driver, torch_dense(), compile_mode="default")
    assert not program.warnings and list(tmp_path.rglob("*.so"))
    x = sample(0, "float32", 2)
    assert_same(run_once(program, x), [dense(x)])


def test_programs_load_at_the_same_time(driver):
    model = torch_file(Doubler(), torch.zeros(2))
    with ThreadPoolExecutor(4) as pool:
        programs = list(pool.map(lambda _: compile_model(driver, model), range(4)))
    assert_same([run_once(program, X)[0] for program in programs], [2 * X + 1] * 4)


def with_text_replaced(model, old, new):
    """The exported program, with a name in its graph changed."""
    source, file = zipfile.ZipFile(io.BytesIO(model)), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in source.namelist():
            data = source.read(name)
            archive.writestr(name, data.replace(old, new) if name.endswith(".json") else data)
    return file.getvalue()


def test_outputs_may_come_in_a_class_of_a_library_that_is_not_installed(driver):
    model = with_text_replaced(torch_file(Listed(), torch.zeros(2)), b"builtins.list", b"absent.ModelOutput")
    assert_same(run_once(compile_model(driver, model), X), [X + 1, X + 2])


def test_an_operator_of_a_library_that_is_not_installed_is_named(driver):
    model = with_text_replaced(torch_file(Ranker(), torch.zeros(2)), b"aten.argmax", b"absent.nms")
    with pytest.raises(UnsupportedModelError, match=r"absent\.nms"):
        compile_model(driver, model)


class Fused(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(8, 16, batch_first=True)

    def forward(self, x):
        heads = self.lstm(x)[0].unsqueeze(0)
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)


@pytest.mark.filterwarnings("ignore:The tensor attributes self.lstm")
def test_fused_kernels_count_like_the_products_in_them(driver):
    program = compile_model(driver, torch_file(Fused(), torch.zeros(1, 5, 8)))
    recurrence, attention = 5 * 4 * 16 * (8 + 16), 2 * 5 * 5 * 16
    assert program.cost(0, [(1, 5, 8)]).flops == 2 * (recurrence + attention)
