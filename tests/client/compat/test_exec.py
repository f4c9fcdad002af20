"""`tensord exec`, and the programs under it."""

import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensord
from tensord import compat
from tensord_daemon.cli import main
from tests.support.delegates import build_delegate, negation
from tests.support.engine.variables import store_and_apply
from tests.support.processes import has_ended
from tests.support.subjects import onnx_dense, tflite_dense
from tests.support.waiting import wait_until

EXEC = [sys.executable, "-m", "tensord_daemon", "exec"]
RUNS_BOTH = """
    import importlib.metadata, sys
    import numpy as np
    import onnxruntime as ort
    import tflite_runtime.interpreter as tflite
    from ai_edge_litert.interpreter import Interpreter
    from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

    assert tflite.Interpreter is Interpreter and Interpreter.__module__.startswith("tensord.")
    assert ort.capi.onnxruntime_pybind11_state.NoSuchFile is NoSuchFile
    assert importlib.metadata.version("onnxruntime") == ort.__version__
    assert importlib.metadata.version("tflite-runtime")[0].isdigit()
    interpreter = Interpreter("negation.tflite")
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.float32([1, 2]))
    interpreter.invoke()
    session = ort.InferenceSession("dense.onnx")
    (y,) = session.run(None, {"x": np.zeros((3, session.get_inputs()[0].shape[1]), np.float32)})
    assert not any(name in open("/proc/self/maps").read() for name in ("libLiteRt", "onnxruntime"))
    print(interpreter.get_tensor(1), len(y))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for runtime in ("ai_edge_litert", "onnxruntime"):
        pytest.importorskip(runtime)
    monkeypatch.chdir(tmp_path)
    Path("negation.tflite").write_bytes(negation(2))
    Path("dense.onnx").write_bytes(onnx_dense())


def script(code, name="app.py"):
    Path(name).write_text(textwrap.dedent(code))
    return name


def output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_program_and_its_children_get_the_stand_ins(shared_daemon):
    script(RUNS_BOTH, "child.py")
    Path("site").mkdir()
    script("import builtins; builtins.customised = True", "site/sitecustomize.py")
    parent = script("""
        import subprocess, sys
        assert customised and "tensord" not in sys.modules and "numpy" not in sys.modules
        subprocess.run([sys.executable, "child.py"], check=True)
        try:
            import onnxruntime.quantization
        except ImportError as error:
            print(error, sys.argv[1:])
        sys.exit(7)
    """)
    environment = shared_daemon.env | {"PYTHONPATH": "site"}
    command = [*EXEC, "--", sys.executable, parent, "--device", "--", "-I"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout.splitlines() == [
        "[-1. -2.] 3",
        "tensord's stand-in does not support onnxruntime.quantization ['--device', '--', '-I']",
    ]


@pytest.mark.system
def test_a_forked_child_goes_on_with_what_its_parent_made(shared_daemon):
    program = script(
        textwrap.dedent(RUNS_BOTH)
        + textwrap.dedent("""
            import os
            sys.stdout.flush()
            if os.fork() == 0:
                interpreter.tensor(0)()[1] = 5
                interpreter.invoke()
                (y,) = session.run(None, {"x": np.zeros((4, session.get_inputs()[0].shape[1]), np.float32)})
                print(interpreter.get_tensor(1), len(y))
                sys.exit()
            assert os.wait()[1] == 0
            interpreter.invoke()
            print(interpreter.get_tensor(1))
        """)
    )
    assert output(shared_daemon.cli("exec", "--", sys.executable, program)).splitlines() == [
        "[-1. -2.] 3",
        "[-1. -5.] 4",
        "[-1. -2.]",
    ]


@pytest.mark.system
def test_a_forked_child_never_starts_quietly_from_another_state(shared_daemon):
    Path("variables.tflite").write_bytes(store_and_apply())
    program = script("""
        import os, numpy as np
        from tflite_runtime.interpreter import Interpreter
        interpreter = Interpreter("variables.tflite")
        def call(key):
            runner = interpreter.get_signature_runner(key)
            runner(**dict.fromkeys(runner.get_input_details(), np.int32([5, 7])))
        call("store")
        if os.fork() == 0:
            call("apply")
        else:
            os.wait()
    """)
    result = shared_daemon.cli("exec", "--", sys.executable, program)
    assert "does not support keeping a model's state across a fork" in result.stderr


@pytest.mark.system
@pytest.mark.parametrize(("flags", "device"), [([], "litert"), (["--device", "auto"], "native")])
def test_only_auto_leaves_the_runtime_that_the_program_imports(shared_daemon, flags, device):
    Path(name := f"on-{device}.tflite").write_bytes(tflite_dense("int8", batch=7 + len(flags)))
    program = script("""
        import sys, tensord
        from tflite_runtime.interpreter import Interpreter
        interpreter = Interpreter(sys.argv[1])
        interpreter.allocate_tensors()
        print(*(model.device for model in tensord.connect().status().models if model.name == sys.argv[1]))
    """)
    assert output(shared_daemon.cli("exec", *flags, "--", sys.executable, program, name)).split() == [device]


def test_what_cannot_work_is_refused_before_the_program_starts(found, capsys, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the program was started"))
    Path(script(f"#!{sys.executable} -E\n", "tool")).chmod(0o755)
    for words, message in (
        ([], "name a program"),
        (["--", "absent"], "there is no program absent"),
        (["--", script("")], "try: tensord exec -- python3 app.py"),
        (["--", sys.executable, "-X", "utf8", "-uI", "app.py"], "flag -I keeps the stand-ins out"),
        (["--", "./tool"], "flag -E keeps the stand-ins out"),
    ):
        assert main(["exec", *words]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.system
def test_an_unknown_device_is_refused(shared_daemon):
    result = shared_daemon.cli("exec", "--device", "nativ", "--", "true")
    assert result.returncode == 1 and "there is no device 'nativ'" in result.stderr


@pytest.mark.system
def test_an_environment_without_tensord_or_a_runtime_borrows_the_client(shared_daemon):
    venv.create("other")
    Path("tensord").mkdir()  # As where the source was cloned beside the program.
    packages = Path(sysconfig.get_path("purelib", vars={"base": "other"}))
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    check = "assert np.__file__.startswith(sys.prefix) and not importlib.util.find_spec('pytest')"
    program = script(f"{RUNS_BOTH}\n    import importlib.util; {check}")
    assert output(shared_daemon.cli("exec", "--", "other/bin/python", program)) == "[-1. -2.] 3\n"

    own_classes = script("""
        import importlib.util, sys, tensord
        import numpy as np, onnxruntime
        assert sys.modules["tensord"] is tensord and onnxruntime.InferenceSession is tensord.compat.InferenceSession
        assert not importlib.util.find_spec("zmq")
        runtime = tensord.connect()
        executor = runtime.compile("negation.tflite").create_executor()
        executor.set_input(0, np.float32([1, -2]))
        executor.run()
        print(executor.top_k(1)[0].index, runtime.allocate_frame(8, 8, "rgb").to_jpeg()[:2].hex())
    """)
    Path("tensord").rmdir()
    assert output(shared_daemon.cli("exec", "--", "other/bin/python", own_classes)) == "1 ffd8\n"

    another_release = script("""
        import importlib.machinery
        importlib.machinery.EXTENSION_SUFFIXES[0] = ".cpython-39.so"
        try:
            import onnxruntime
        except ImportError:
            print("It would go on with another runtime.")
    """)
    result = shared_daemon.cli("exec", "--", "other/bin/python", another_release)
    assert result.returncode == 1 and "this Python (cpython-39) cannot borrow" in result.stderr
    assert "other/bin/python -m pip install ." in result.stderr


@pytest.mark.system
def test_without_a_daemon_the_program_gets_one_that_ends_with_it():
    program = script(f"""{RUNS_BOTH}
    import os, tensord
    with tensord.launch() as own:  # Whose workers must get the real runtimes.
        print(own.compile("negation.tflite", device="litert")([3, 4])[0])
    print(os.environ["TENSORD_RUNTIME_DIR"], flush=True)
    input()
    """)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*EXEC, "--", sys.executable, program], text=True, **pipes) as process:
        *answers, runtime_dir = (process.stdout.readline().strip() for _ in range(3))
        assert answers == ["[-1. -2.] 3", "[-3. -4.]"], process.stderr.read()
        (daemon,) = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait() == -signal.SIGTERM
        wait_until(lambda: not Path(runtime_dir).exists())
        wait_until(lambda: has_ended(daemon))
        assert "gets a private one" in process.stderr.read()


@pytest.fixture
def accelerated(start_daemon, tmp_path, monkeypatch):
    """A daemon with two sticks of one kind, which add 0.5 and 100 to a result, and two providers that are absent."""
    library = build_delegate(tmp_path)
    (tmp_path / "usb0").touch()
    (tmp_path / "usb1").touch()
    daemon = start_daemon(f"""
        [devices]
        first = {{ driver = "litert", target = "{library}", options = {{ device = "{tmp_path}/usb0", offset = 0.5 }} }}
        second = {{ driver = "litert", target = "{library}", options = {{ device = "{tmp_path}/usb1", offset = 100 }} }}
        tensorrt = {{ driver = "onnxruntime", target = "TensorrtExecutionProvider" }}
        cuda = {{ driver = "onnxruntime", target = "CUDAExecutionProvider", cpu_fallback = true }}
    """)
    monkeypatch.setenv("TENSORD_RUNTIME_DIR", str(daemon.runtime_dir))
    return daemon


@pytest.mark.system
def test_two_unchanged_programs_share_hardware_that_admits_one_process(accelerated, tmp_path):
    program = script("""
        import sys
        import numpy as np
        from ai_edge_litert.interpreter import Interpreter, load_delegate
        delegate = load_delegate(sys.argv[1], {"device": sys.argv[2], "offset": 0.5})
        interpreter = Interpreter("negation.tflite", experimental_delegates=[delegate])
        interpreter.allocate_tensors()
        for line in sys.stdin:
            interpreter.set_tensor(0, np.float32([1, float(line)]))
            interpreter.invoke()
            print(interpreter.get_tensor(1).tolist(), flush=True)
    """)
    command = [sys.executable, program, tmp_path / "libaccelerator.so", tmp_path / "usb0"]

    def start(*prefix):
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        return subprocess.Popen([*prefix, *command], env=accelerated.env, text=True, bufsize=1, **pipes)

    def ask(process, number):
        print(number, file=process.stdin)
        return process.stdout.readline().strip()

    with start() as alone:
        assert ask(alone, 2) == "[-0.5, -1.5]"
        assert "Failed to load delegate" in subprocess.run(command, capture_output=True, text=True).stderr
    (tmp_path / "usb0").write_text("")
    with start(*EXEC, "--") as one, start(*EXEC, "--") as other:
        for number in range(5):
            assert ask(one, number) == f"[-0.5, {0.5 - number}]"
            assert ask(other, -number) == f"[-0.5, {0.5 + number}]"
    assert set((tmp_path / "usb0").read_text().split()) == {str(accelerated.worker("first").pid)}


@pytest.mark.system
def test_delegates_and_providers_select_devices_and_never_the_cpu_quietly(accelerated, tmp_path):
    def first_result(delegate):
        interpreter = compat.Interpreter("negation.tflite", experimental_delegates=[delegate], num_threads=4)
        interpreter.invoke()
        return interpreter.get_tensor(1)[0]

    stick = compat.load_delegate("libaccelerator.so.1")
    assert first_result(stick) == 0.5
    assert first_result(compat.load_delegate("libaccelerator.so", {"device": tmp_path / "usb1"})) == 100
    with pytest.warns(RuntimeWarning, match="not the program's offset=7"):
        assert first_result(compat.load_delegate("libaccelerator.so", {"offset": 7})) == 0.5
    with pytest.raises(RuntimeError, match="takes none of the model's operations"):
        compat.Interpreter(model_content=tflite_dense(), experimental_delegates=[stick])
    for kind in (OSError, ValueError):
        with pytest.raises(kind, match=r"no device with the target libedgetpu\.so\.1"):
            compat.load_delegate("libedgetpu.so.1")

    tensorrt, cuda, cpu = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))
    assert compat.onnxruntime.get_available_providers() == [cuda, cpu]
    with pytest.raises(Exception, match="'tensorrt' is unavailable") as refusal:
        compat.InferenceSession("dense.onnx", providers=[tensorrt, cpu])
    assert isinstance(refusal.value.__cause__, tensord.DeviceUnavailableError)
    with pytest.warns(RuntimeWarning, match="CPU"):  # Which the configuration allows for this device.
        session = compat.InferenceSession("dense.onnx", providers=[tensorrt, cuda, cpu])
    assert [model.device for model in accelerated.status().models if model.name == "dense.onnx"] == ["cuda"]
    session.set_providers([cpu])
    assert session.get_providers() == [cpu]
