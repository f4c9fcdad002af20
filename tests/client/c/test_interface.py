"""What holds for the header and the library as a whole."""

import contextlib
import re
from pathlib import Path

import pytest

import tensord
from tensord_shm.errors import Error
from tensord_shm.specs import ITEM_SIZES
from tests.client.c.library import FUNCTIONS
from tests.support import c_library, fake, needs
from tests.support.c_library import call

LAYOUT = Path(__file__).with_name("layout.txt")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return c_library.build(tmp_path_factory)


@pytest.mark.parametrize(("compiler", "language", "standard"), [("cc", "c", "c11"), ("c++", "c++", "c++11")])
def test_the_header_compiles_cleanly(compiler, language, standard):
    warnings = [*c_library.WARNINGS, "-pedantic", "-Wconversion", "-Wshadow"]
    header = c_library.SOURCE / "include" / "tensord.h"
    call(needs.program(compiler), "-x", language, f"-std={standard}", *warnings, "-fsyntax-only", header)


def test_it_exports_the_header_and_nothing_else_under_a_versioned_name(build):
    library = build.folder / "libtensord.so"
    assert sorted(call("nm", "-Dj", "--defined-only", library).split()) == sorted(FUNCTIONS)
    assert "Library soname: [libtensord.so.0]" in call("readelf", "-d", library)


def test_it_links_nothing_that_exits_prints_or_handles_signals(build):
    imports = re.findall(
        r"^\w+", call("nm", "-Dj", "--undefined-only", build.folder / "libtensord.so"), re.MULTILINE
    )
    forbidden = (
        r"_*(exit|abort|assert_fail|v?[fd]?printf|f?puts|perror|std(out|err)|signal|sigaction|write)(_chk)?"
    )
    assert "sendmsg" in imports
    assert not [name for name in imports if re.fullmatch(forbidden, name)]


def test_no_field_moves_and_no_constant_changes(c):
    """layout.txt has the 64-bit ABI. A release may add lines to it, and change none."""
    lines = []
    for name in c.ffi.list_types()[1]:
        struct = c.ffi.typeof(f"struct {name}")
        fields = struct.fields or []
        lines += [f"{name}.{key} {field.offset} {c.ffi.sizeof(field.type)}" for key, field in fields]
        if fields and fields[0][0] == "struct_size":  # A field that went into padding would go unannounced.
            assert fields[-1][1].offset + c.ffi.sizeof(fields[-1][1].type) == c.ffi.sizeof(struct), name
    lines += [f"{name} {getattr(c.raw, name)}" for name in dir(c.raw) if name.isupper()]
    assert lines == LAYOUT.read_text().splitlines()


def test_names_are_those_of_python(c):
    for error in (Error, *Error.__subclasses__()):
        assert c.text(c.raw.tensord_status_name(c.constant(error.code))) == error.code
    for name, size in ITEM_SIZES.items():
        assert c.text(c.raw.tensord_dtype_name(c.constant(name))) == name
        assert c.raw.tensord_dtype_size(c.constant(name)) == size
    assert c.text(c.raw.tensord_status_name(999)) == c.text(c.raw.tensord_dtype_name(999)) == "unknown"
    assert c.text(c.raw.tensord_version()) == tensord.__version__


def test_no_null_pointer_crashes_a_function(c, start_daemon):
    """Each pointer of each function in turn, among real handles and zeroed memory."""
    ffi = c.ffi
    with contextlib.ExitStack() as stack:
        daemon = start_daemon('[cameras.door]\nsource = "program"')
        runtime = stack.enter_context(c.runtime(daemon.runtime_dir))
        frame = c.struct("frame", format=c.constant("gray"), width=8, height=8)
        model = stack.enter_context(
            c.handle("model", "compile_bytes", runtime, fake.model(), len(fake.model()), None)
        )
        handles = {
            "runtime": runtime,
            "model": model,
            "executor": stack.enter_context(c.handle("executor", "create_executor", model, None)),
            "memory": stack.enter_context(c.handle("memory", "allocate_memory", runtime, 64)),
            "graph": stack.enter_context(c.handle("graph", "graph_create")),
            "subscription": stack.enter_context(
                c.handle("subscription", "subscribe", runtime, None, 0, None)
            ),
            "feed": stack.enter_context(c.handle("feed", "create_feed", runtime, b"door", frame)),
        }

        def plausible(kind):
            if kind.kind != "pointer":
                return 1
            handle = handles.get(kind.cname.removeprefix("tensord_").removesuffix(" *"))
            return handle or stack.enter_context(
                ffi.new("char[]" if kind.item.cname == "void" else f"{kind.item.cname}[]", 2)
            )

        for name in FUNCTIONS:
            function = getattr(c.raw, name)
            kinds, result = ffi.typeof(function).args, ffi.typeof(function).result
            for position in (index for index, kind in enumerate(kinds) if kind.kind == "pointer"):
                arguments = [
                    ffi.NULL if index == position else plausible(kind) for index, kind in enumerate(kinds)
                ]
                outcome = function(*arguments)
                if (made := re.fullmatch(r"(\w+) \* \*", kinds[-1].cname)) and arguments[-1]:
                    getattr(c.raw, f"{made[1]}_close")(arguments[-1][0])
                is_handle = kinds[position].item.cname.removeprefix("tensord_") in handles
                if result.cname == "tensord_status" and is_handle and not name.endswith("with_memory"):
                    assert outcome == c.constant("invalid_argument"), name
                    assert re.fullmatch(rf"{name}: \w+ is NULL", c.text(c.raw.tensord_last_error()))


def test_runs_allocate_nothing_and_a_client_holds_under_10_mb(build, shared_daemon, tmp_path):
    model = needs.corpus("tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite")
    program = build.compile(
        tmp_path / "footprint", Path(__file__).with_name("footprint.c"), flags=["-D_GNU_SOURCE"]
    )
    *counts, kibibytes = map(int, call(program, model, env=shared_daemon.env).split())
    assert all(counts[::2]), "setting up allocates, so the counting is broken"
    assert counts[1::2] == [0, 0]
    assert kibibytes * 1024 < 10e6
