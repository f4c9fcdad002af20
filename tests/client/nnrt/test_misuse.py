"""The code that each mistake gives. misuse.c has the objects and the stages that the table speaks of."""

import re
from typing import NamedTuple

import pytest

from tests.support import nnrt
from tests.support.c_library import call

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("nnrt")]

FAILED, INVALID, FORBIDDEN, INVALID_FILE, INVALID_PATH, DYNAMIC_SHAPE, UNAVAILABLE = 1, 2, 4, 6, 8, 13, 14
NULL = 0
"""What a call that returns a pointer prints when it fails."""


class Row(NamedTuple):
    stage: str
    """With "dynamic " before it for the dynamic model."""
    calls: str
    """Less their OH_NN. All but the last prepare for it."""
    code: int
    says: str


def add(attributes="INDICES(3)", inputs="INDICES(0, 1)", outputs="INDICES(2)", op="OH_NN_OPS_ADD"):
    return f"Model_AddOperation(model, {op}, {attributes}, {inputs}, {outputs})"


def specify(inputs="INDICES(0, 1)", outputs="INDICES(2)"):
    return f"Model_SpecifyInputsAndOutputs(model, {inputs}, {outputs})"


def attribute(tag, dtype, value=None):
    """Adds tensor 4."""
    data = f"Model_SetTensorData(model, 4, &({dtype}_t){{{value}}}, sizeof({dtype}_t)); " if value else ""
    return f"Model_AddTensor(model, TAGGED(OH_NN_{tag}, OH_NN_{dtype.upper()}, 1)); {data}"


def quantized(scales, zero_points, bits):
    return (
        f"QuantParam_SetScales(quant, (double[]){{1, 1}}, {scales}); "
        f"QuantParam_SetZeroPoints(quant, (int32_t[]){{0, 0}}, {zero_points}); "
        f"QuantParam_SetNumBits(quant, (uint32_t[]){{{bits}}}, 1); Model_SetTensorQuantParams(model, 0, quant)"
    )


def with_scales(scales):
    """Adds an int8 [3]."""
    parameters = f"{scales.count(',') + 1}, (uint32_t[]){{8, 8}}, (double[]){{{scales}}}, (int32_t[]){{0, 0}}"
    tensor = f"OH_NN_INT8, 1, (int32_t[]){{3}}, &(OH_NN_QuantParam){{{parameters}}}, 0"
    return f"Model_AddTensor(model, &(OH_NN_Tensor){{{tensor}}}); "


def set_input(index=0, tensor="TENSOR(OH_NN_FLOAT32, 2, 2)", length=16):
    return f"Executor_SetInput(executor, {index}, {tensor}, buffer, {length})"


def set_memory(index=0, tensor="TENSOR(OH_NN_FLOAT32, 2, 2)"):
    return f"Executor_SetInputWithMemory(executor, {index}, {tensor}, memory)"


def run_sync(inputs="tensors, 2", outputs="tensors + 2, 1"):
    return f"Executor_RunSync(executor, {inputs}, {outputs})"


def reshape(index, shape):
    return f"TensorDesc_SetShape(OH_NNTensor_GetTensorDesc(tensors[{index}]), SHAPE({shape})); "


BUILD = "Compilation_Build(compilation)"
RUN = "Executor_Run(executor)"
RUN_ASYNC = "Executor_RunAsync(executor, tensors, {}, tensors + 2, 1, {}, buffer)"
OPERATIONS = "Model_GetAvailableOperations(model, {}, &(const bool *){{{}}}, &(uint32_t){{0}})"
TOO_MANY = "&(OH_NN_UInt32Array){many, 201}"
DYNAMIC_DESC = "TensorDesc_SetShape(desc, SHAPE(-1, 2)); "
SMALL_OUTPUT = "tensors[3] = make_tensor(OH_NN_FLOAT32, SHAPE(-1, 2), 8); "
TAKEN = "(void *)buffer"

# fmt: off
TABLE = [Row(*row) for row in [
    # Models
    ("FINISHED", "Model_AddTensor(model, TENSOR(OH_NN_INT8, 1))", FORBIDDEN, "finished"),
    ("FINISHED", "Model_AddTensorToModel(model, desc)", FORBIDDEN, "finished"),
    ("FINISHED", add(), FORBIDDEN, "finished"),
    ("FINISHED", "Model_SetTensorData(model, 0, buffer, 16)", FORBIDDEN, "finished"),
    ("FINISHED", "Model_SetTensorType(model, 0, OH_NN_TENSOR)", FORBIDDEN, "finished"),
    ("FINISHED", "Model_SetTensorQuantParams(model, 0, quant)", FORBIDDEN, "finished"),
    ("FINISHED", specify(), FORBIDDEN, "finished"),
    ("FINISHED", "Model_Finish(model)", FORBIDDEN, "finished"),
    ("EMPTY", "Model_Finish(model)", FORBIDDEN, "no operations"),
    ("TENSORS", f"{specify()}; Model_Finish(model)", FORBIDDEN, "no operations"),
    ("OPERATION", "Model_Finish(model)", FORBIDDEN, "SpecifyInputsAndOutputs"),
    ("SPECIFIED", "Model_AddTensor(model, TENSOR(OH_NN_UNKNOWN, 1)); Model_Finish(model)", INVALID, "dtype"),
    ("SPECIFIED", with_scales("0") + "Model_Finish(model)", INVALID, "scale"),
    ("SPECIFIED", with_scales("1, 1") + "Model_Finish(model)", INVALID, "scales"),
    ("SPECIFIED", specify(), FORBIDDEN, "already"),
    ("SPECIFIED", OPERATIONS.format(0, "NULL"), FORBIDDEN, "Finish"),
    ("FINISHED", OPERATIONS.format(12345, "NULL"), FAILED, "12345"),
    ("FINISHED", OPERATIONS.format(0, TAKEN), INVALID, "*isSupported == NULL"),
    ("TENSORS", "Model_SetTensorData(model, 0, buffer, 15)", INVALID, "16 bytes, not 15"),
    ("TENSORS", "Model_SetTensorData(model, 0, buffer, 17)", INVALID, "16 bytes, not 17"),
    ("TENSORS", "Model_SetTensorData(model, 0, buffer, 0)", INVALID, "length > 0"),
    ("TENSORS", "Model_SetTensorData(model, 3, buffer, 1)", INVALID, "already"),
    ("TENSORS", "Model_SetTensorData(model, 4, buffer, 1)", INVALID, "no tensor 4"),
    ("dynamic TENSORS", "Model_SetTensorData(model, 0, buffer, 8)", FORBIDDEN, "[-1, 2]"),
    ("TENSORS", "Model_SetTensorType(model, 4, OH_NN_TENSOR)", INVALID, "no tensor 4"),
    ("TENSORS", "Model_SetTensorType(model, 0, 163)", INVALID, "tensorType"),
    ("TENSORS", "Model_SetTensorQuantParams(model, 4, quant)", INVALID, "no tensor 4"),
    ("TENSORS", quantized(1, 1, bits=16), INVALID, "8 bits"),
    ("TENSORS", quantized(2, 1, bits=8), INVALID, "2, 1 and 1"),
    ("TENSORS", quantized(1, 2, bits=8), INVALID, "1, 2 and 1"),
    *(
        ("TENSORS", make(**wrong), INVALID, says)
        for make in (add, specify)
        for wrong, says in [
            ({"inputs": "NO_INDICES"}, "inputs, not 0"),
            ({"outputs": "NO_INDICES"}, "outputs, not 0"),
            ({"inputs": TOO_MANY}, "inputs, not 201"),
            ({"outputs": TOO_MANY}, "outputs, not 201"),
            ({"inputs": "&(OH_NN_UInt32Array){NULL, 2}"}, "both data and a size"),
            ({"inputs": "INDICES(0, 4)"}, "no tensor 4"),
            ({"outputs": "INDICES(4)"}, "no tensor 4"),
            ({"outputs": "INDICES(1)"}, "both an input and an output"),
            ({"inputs": "INDICES(0, 3)"}, "is an attribute"),
            ({"outputs": "INDICES(3)"}, "is an attribute"),
        ]
    ),
    *(("TENSORS", add(op=op), INVALID, "no OH_NN_OperationType") for op in (0, 109, -1)),
    ("TENSORS", add(inputs="INDICES(0)"), INVALID, "ADD takes 2 input"),
    ("TENSORS", add("NO_INDICES", "INDICES(0)", "INDICES(1, 2)", "OH_NN_OPS_RELU"), INVALID, "1 output"),
    ("TENSORS", add("NO_INDICES", "INDICES(0, 1, 1)", op="OH_NN_OPS_CONV2D"), INVALID, "weights"),
    ("TENSORS", add("INDICES(4)"), INVALID, "no tensor 4"),
    ("TENSORS", add("INDICES(0)"), INVALID, "no attribute of ADD"),
    ("TENSORS", add("INDICES(3, 3)"), INVALID, "was given 2"),
    ("TENSORS", add(op="OH_NN_OPS_MUL"), INVALID, "no attribute of MUL"),
    ("TENSORS", attribute("ADD_ACTIVATIONTYPE", "int32", 1) + add("INDICES(4)"), INVALID, "one int8"),
    ("TENSORS", attribute("ADD_ACTIVATIONTYPE", "int8", 3) + add("INDICES(4)"), INVALID, "OH_NN_FuseType"),
    ("TENSORS", attribute("ADD_ACTIVATIONTYPE", "int8") + add("INDICES(4)"), INVALID, "no data"),
    ("TENSORS", attribute("MAX_POOL_PAD_MODE", "int8", -1) + add("INDICES(4)", "INDICES(0)", op="OH_NN_OPS_MAX_POOL"),
     INVALID, "0 for same"),
    # Tensors of a model
    *(("EMPTY", f"Model_AddTensor(model, TENSOR(OH_NN_INT8, 2, {size}))", INVALID, "positive") for size in (0, -2)),
    ("EMPTY", "Model_AddTensor(model, TENSOR(OH_NN_INT32, 32768, 32768))", INVALID, "4 GiB"),
    ("EMPTY", "Model_AddTensor(model, TENSOR(OH_NN_INT8, 65536, 65536, 65536, 65536))", INVALID, "4 GiB"),
    ("EMPTY", "Model_AddTensor(model, TENSOR(13, 1))", INVALID, "OH_NN_DataType"),
    ("EMPTY", "Model_AddTensor(model, TAGGED(163, OH_NN_INT8, 1))", INVALID, "type"),
    ("EMPTY", "Model_AddTensor(model, &(OH_NN_Tensor){OH_NN_INT8, 2, NULL, NULL, 0})", INVALID, "dimensions"),
    ("EMPTY", "Model_AddTensor(model, &(OH_NN_Tensor){OH_NN_INT8, 0, NULL, &(OH_NN_QuantParam){0}, 0})",
     INVALID, "scale"),
    ("EMPTY", "TensorDesc_SetShape(desc, SHAPE(0)); Model_AddTensorToModel(model, desc)", INVALID, "positive"),
    ("EMPTY", "QuantParam_SetScales(quant, (double[]){1}, 0)", INVALID, "quantCount > 0"),
    # Descriptions
    *(("EMPTY", f"TensorDesc_SetShape(desc, (int32_t[11]){{1}}, {n})", INVALID, "shapeLength") for n in (0, 11)),
    ("EMPTY", "TensorDesc_SetDataType(desc, 13)", INVALID, "dataType"),
    ("EMPTY", "TensorDesc_SetFormat(desc, 4)", INVALID, "format"),
    ("EMPTY", DYNAMIC_DESC + "TensorDesc_GetElementCount(desc, &(size_t){0})", DYNAMIC_SHAPE, "dynamic"),
    ("EMPTY", DYNAMIC_DESC + "TensorDesc_GetByteSize(desc, &(size_t){0})", DYNAMIC_SHAPE, "dynamic"),
    ("EMPTY", "TensorDesc_SetDataType(desc, 0); TensorDesc_GetByteSize(desc, &(size_t){0})", INVALID, "data type"),
    ("EMPTY", "TensorDesc_SetShape(desc, SHAPE(1 << 30, 1 << 30, 1 << 30)); TensorDesc_GetByteSize(desc, &(size_t){0})",
     INVALID, "overflows"),
    ("EMPTY", f"TensorDesc_GetName(desc, &(const char *){{{TAKEN}}})", INVALID, "*name == NULL"),
    ("EMPTY", f"TensorDesc_GetShape(desc, &(int32_t *){{{TAKEN}}}, &(size_t){{0}})", INVALID, "*shape == NULL"),
    # Devices
    ("EMPTY", f"Device_GetAllDevicesID(&(const size_t *){{{TAKEN}}}, &(uint32_t){{0}})", INVALID, "== NULL"),
    ("EMPTY", f"Device_GetName(0, &(const char *){{{TAKEN}}})", INVALID, "*name == NULL"),
    ("EMPTY", "Device_GetName(12345, &(const char *){NULL})", FAILED, "12345"),
    ("EMPTY", "Device_GetType(12345, &(OH_NN_DeviceType){0})", INVALID, "12345"),
    # Compilations
    ("SPECIFIED", f"compilation = OH_NNCompilation_Construct(model); {BUILD}", INVALID, "Finish"),
    ("UNBUILT", f"Compilation_SetPerformanceMode(compilation, 5); {BUILD}", INVALID, "PerformanceMode"),
    ("UNBUILT", f"Compilation_SetPriority(compilation, 4); {BUILD}", INVALID, "Priority"),
    ("UNBUILT", f"Compilation_SetDevice(compilation, 12345); {BUILD}", FAILED, "12345"),
    ("UNBUILT", f'Compilation_SetDevice(compilation, device_named("native")); {BUILD}', FAILED, "native"),
    ("TENSORS", f"{add('NO_INDICES', op='OH_NN_OPS_ASSERT')}; {specify()}; Model_Finish(model); "
                f"compilation = OH_NNCompilation_Construct(model); {BUILD}", FAILED, "ASSERT"),
    ("UNBUILT", f'Compilation_SetCache(compilation, "missing", 1); {BUILD}', INVALID_PATH, "missing"),
    ("UNBUILT", f'Compilation_SetCache(compilation, ".", UINT32_MAX); {BUILD}', INVALID, "reserved"),
    ("UNBUILT", f'Compilation_AddExtensionConfig(compilation, "a\\n", "1", 1); {BUILD}', INVALID, 'config "a "'),
    ("UNBUILT", f'Compilation_AddExtensionConfig(compilation, "threads", "x", 1); {BUILD}', INVALID, "number"),
    ("UNBUILT", f'Compilation_AddExtensionConfig(compilation, "pin_memory", "2", 1); {BUILD}', INVALID, "true"),
    ("UNBUILT", f'Compilation_AddExtensionConfig(compilation, "threads", "99", 3); {BUILD}', INVALID, "not 99"),
    ("UNBUILT", f'Compilation_AddExtensionConfig(compilation, "compile_mode", "x", 1); {BUILD}', INVALID, "mode"),
    ("UNBUILT", 'Compilation_AddExtensionConfig(compilation, "", "1", 1)', INVALID, "configName"),
    ("UNBUILT", f"Compilation_ImportCacheFromBuffer(compilation, buffer, 8); {BUILD}", INVALID, "has a model"),
    ("UNBUILT", "Compilation_ExportCacheToBuffer(compilation, buffer, 8, &(size_t){0})", INVALID, "Build"),
    ("BUILT", "Compilation_ExportCacheToBuffer(compilation, buffer, 8, &(size_t){0})", INVALID, "has 8"),
    ("UNBUILT", f"Compilation_SetDevice(compilation, 12345); (void)OH_NN{BUILD}; {BUILD}", INVALID, "once"),
    ("BUILT", BUILD, INVALID, "once"),
    *(
        ("BUILT", f"Compilation_{setter}", FORBIDDEN, "after OH_NNCompilation_Build")
        for setter in ["SetDevice(compilation, 0)", 'SetCache(compilation, ".", 1)', "SetPriority(compilation, 1)",
                       "SetPerformanceMode(compilation, 1)", "EnableFloat16(compilation, true)"]
    ),
    *(
        ("EMPTY", f"replace_compilation(OH_NNCompilation_Construct{how}); {then}{BUILD}", code, says)
        for how, then, code, says in [
            ("ForCache()", "", INVALID, "no model"),
            ("ForCache()", 'Compilation_SetCache(compilation, ".", 1); ', INVALID, "no cache of version 1"),
            ("ForCache()", "Compilation_ImportCacheFromBuffer(compilation, buffer, 64); ", INVALID_FILE, "export"),
            ('WithOfflineModelFile("missing.tflite")', "", INVALID_PATH, "missing.tflite"),
            ('WithOfflineModelBuffer("no model", 8)', "", INVALID_FILE, "format"),
        ]
    ),
    ("EMPTY", "Compilation_ConstructWithOfflineModelBuffer(buffer, 0)", NULL, "modelSize"),
    ("UNBUILT", "Executor_Construct(compilation)", NULL, "Build"),
    # Executors
    ("EXECUTOR", RUN, INVALID, "input 0 is not set"),
    ("EXECUTOR", f"{set_input()}; {RUN}", INVALID, "input 1 is not set"),
    ("EXECUTOR", f"{set_input()}; {set_input(1)}; {RUN}", INVALID, "output 0 is not set"),
    ("BOUND", f"Executor_DestroyInputMemory(executor, 0, &memory); {RUN}", INVALID, "destroyed"),
    *(
        (stage, make(**wrong), INVALID, says)
        for make in (set_input, set_memory)
        for stage, wrong, says in [
            ("EXECUTOR", {"index": 2}, "no input 2"),
            ("EXECUTOR", {"tensor": "TENSOR(OH_NN_INT32, 2, 2)"}, "float32, not int32"),
            ("EXECUTOR", {"tensor": "TENSOR(OH_NN_FLOAT32, 4)"}, "run at [4]"),
            ("EXECUTOR", {"tensor": "TENSOR(OH_NN_FLOAT32, 1, 2)"}, "run at [1, 2]"),
            ("EXECUTOR", {"tensor": "TAGGED(OH_NN_SOFTMAX_AXIS, OH_NN_FLOAT32, 2, 2)"}, "OH_NN_TENSOR"),
            ("dynamic EXECUTOR", {"tensor": "TENSOR(OH_NN_FLOAT32, -1, 2)"}, "run at [-1, 2]"),
            ("dynamic EXECUTOR", {"tensor": "TENSOR(OH_NN_FLOAT32, 0, 2)"}, "positive"),
            ("dynamic EXECUTOR", {"tensor": "TENSOR(OH_NN_FLOAT32, 3, 2)"}, "24 bytes"),
        ]
    ),
    ("EXECUTOR", set_input(length=15), INVALID, "has 15"),
    ("EXECUTOR", "Executor_SetOutput(executor, 0, buffer, 15)", INVALID, "has 15"),
    ("EXECUTOR", "Executor_SetOutput(executor, 1, buffer, 16)", INVALID, "no output 1"),
    ("dynamic EXECUTOR", "Executor_SetOutput(executor, 0, buffer, 0)", INVALID, "length > 0"),
    ("EXECUTOR", "Executor_SetOutputWithMemory(executor, 0, &(OH_NN_Memory){buffer, 15})", INVALID, "has 15"),
    ("EXECUTOR", "Executor_SetOutputWithMemory(executor, 1, memory)", INVALID, "no output 1"),
    ("dynamic EXECUTOR", "Executor_SetOutputWithMemory(executor, 0, &(OH_NN_Memory){buffer, 0})", INVALID, "length"),
    ("dynamic BOUND", f"Executor_SetOutput(executor, 0, buffer, 8); {RUN}", INVALID, "16 bytes"),
    ("dynamic BOUND", "memory = OH_NNExecutor_AllocateOutputMemory(executor, 0, 8); "
                      f"Executor_SetOutputWithMemory(executor, 0, memory); {RUN}", UNAVAILABLE, "16 bytes"),
    ("dynamic EXECUTOR", SMALL_OUTPUT + run_sync(outputs="tensors + 3, 1"), UNAVAILABLE, "16 bytes"),
    ("EXECUTOR", SMALL_OUTPUT + run_sync(outputs="tensors + 3, 1"), INVALID, "has 8"),
    *(("EXECUTOR", run_sync(inputs=f"tensors, {n}"), INVALID, f"not {n} and 1") for n in (0, 1, 3, 201)),
    *(("EXECUTOR", run_sync(outputs=f"tensors, {n}"), INVALID, f"not 2 and {n}") for n in (0, 2, 201)),
    ("EXECUTOR", run_sync(inputs="tensors + 2, 2"), INVALID, "input tensor 1 is NULL"),
    ("EXECUTOR", run_sync(outputs="tensors + 3, 1"), INVALID, "output tensor 0 is NULL"),
    ("EXECUTOR", run_sync(outputs="tensors, 1"), INVALID, "overlaps"),
    ("EXECUTOR", reshape(0, "1, 2") + run_sync(), INVALID, "run at [1, 2]"),
    ("dynamic EXECUTOR", reshape(0, "-1, 2") + run_sync(), INVALID, "run at [-1, 2]"),
    ("dynamic EXECUTOR", reshape(0, "3, 2") + run_sync(), INVALID, "24 bytes"),
    ("EXECUTOR", f"TensorDesc_SetDataType(OH_NNTensor_GetTensorDesc(tensors[2]), OH_NN_INT32); {run_sync()}",
     INVALID, "output 0 is float32"),
    ("EXECUTOR", RUN_ASYNC.format(2, 1000), FORBIDDEN, "SetOnRunDone"),
    ("BOUND", RUN_ASYNC.format(1, 1000), INVALID, "not 1 and 1"),
    ("BOUND", RUN_ASYNC.format(2, -1), INVALID, "timeout"),
    *(
        ("EXECUTOR", f"Executor_Allocate{role}Memory(executor, {arguments})", NULL, says)
        for role in ("Input", "Output")
        for arguments, says in [("0, 0", "length > 0"), ("2, 16", "put 2"), ("0, SIZE_MAX / 4", "bytes")]
    ),
    ("BOUND", f"Executor_DestroyInputMemory(executor, 1, &memory); NEED(memory); {RUN}", 0, "not destroyed"),
    ("BOUND", f"Executor_DestroyInputMemory(executor, 9, &memory); NEED(memory); {RUN}", 0, "not destroyed"),
    ("BOUND", f"Executor_DestroyOutputMemory(executor, 0, &memory); NEED(memory); {RUN}", 0, "not destroyed"),
    ("EXECUTOR", "Executor_CreateInputTensorDesc(executor, 2)", NULL, "no input 2"),
    ("EXECUTOR", "Executor_CreateOutputTensorDesc(executor, 1)", NULL, "no output 1"),
    ("EXECUTOR", "Executor_GetOutputShape(executor, 1, &(int32_t *){NULL}, &(uint32_t){0})", INVALID, "no output 1"),
    ("EXECUTOR", f"Executor_GetOutputShape(executor, 0, &(int32_t *){{{TAKEN}}}, &(uint32_t){{0}})",
     INVALID, "== NULL"),
    ("EXECUTOR", "Executor_GetInputDimRange(executor, 2, &(size_t *){NULL}, &(size_t *){NULL}, &(size_t){0})",
     INVALID, "no input 2"),
    # Tensors
    ("EMPTY", DYNAMIC_DESC + "Tensor_Create(0, desc)", NULL, "dynamic"),
    ("EMPTY", "Tensor_Create(12345, desc)", NULL, "12345"),
    ("EMPTY", "TensorDesc_SetShape(desc, SHAPE(1 << 28, 2)); Tensor_Create(0, desc)", NULL, "1 GiB"),
    ("EMPTY", "Tensor_CreateWithSize(0, desc, 15)", NULL, "16 bytes"),
    ("EMPTY", "Tensor_CreateWithSize(0, desc, (1 << 30) + 1)", NULL, "1 GiB"),
    ("EMPTY", "Tensor_CreateWithFd(0, desc, -1, 16, 0)", NULL, "fd >= 0"),
    ("EMPTY", "Tensor_CreateWithFd(0, desc, 999, 16, 0)", NULL, "descriptor"),
    ("EXECUTOR", "Tensor_CreateWithFd(0, desc, fd_of(tensors[0]), 16, 1)", NULL, "would have 15"),
    ("EXECUTOR", "Tensor_CreateWithFd(0, desc, fd_of(tensors[0]), 16, 17)", NULL, "size > offset"),
    ("EXECUTOR", "Tensor_CreateWithFd(0, desc, fd_of(tensors[0]), 1 << 20, 0)", NULL, "bytes"),
]]

GOOD = {
    "model": "model", "compilation": "compilation", "executor": "executor", "tensorDesc": "desc",
    "quantParam": "quant", "quantParams": "quant", "memory": "memory", "inputTensor": "tensors",
    "outputTensor": "tensors + 2", "inputCount": "2", "onRunDone": "ignore", "onServiceDied": "free",
    "const NN_Tensor *": "tensors[0]", "const OH_NN_Tensor *": "TENSOR(OH_NN_FLOAT32, 2, 2)",
    "const char *": '"threads"', "const OH_NN_UInt32Array *": "INDICES(0)",
}
"""Arguments that are not null, by name or by type."""
# fmt: on


def null_rows():
    """For each pointer that any function takes, a call with only that one null."""
    for function in nnrt.declared_functions():
        good = [
            "(void *)&(void *){NULL}"
            if "**" in kind
            else GOOD.get(kind)
            or ("(void *)&(size_t){0}" if kind == "size_t *" else GOOD.get(name))
            or ("(void *)buffer" if "*" in kind else "1")
            for kind, name in function.parameters
        ]
        for position, (kind, name) in enumerate(function.parameters):
            if "*" in kind or kind.startswith("NN_On"):
                arguments = ", ".join([*good[:position], "NULL", *good[position + 1 :]])
                text = f"{function.name.removeprefix('OH_NN')}({arguments})"
                if function.result == "void":
                    yield Row("BOUND", f"{text}; {RUN}", 0, "")
                else:
                    yield Row("BOUND", text, NULL if "*" in function.result else INVALID, f"{name} != NULL")


ROWS = [*TABLE, *null_rows()]


def as_c(rows):
    results = {function.name: function.result for function in nnrt.declared_functions()}
    lines, entries = [], []
    for index, row in enumerate(rows):
        *steps, last = (re.sub(r"^(?=[A-Z][a-z]\w+_)", "OH_NN", step) for step in row.calls.split("; "))
        checked = [results.get(step.partition("(")[0]) == "OH_NN_ReturnCode" for step in steps]
        body = "".join(
            f"OK({step}); " if ok else f"{step}; " for step, ok in zip(steps, checked, strict=True)
        )
        lines.append(f"static long row{index}(void) {{ {body}return (long){last}; }}")
        dynamic, _, stage = row.stage.rpartition(" ")
        entries.append(f"{{{stage}, {-1 if dynamic else 2}, row{index}}},")
    return "\n".join([*lines, "static const Row TABLE[] = {", *entries, "};"])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, shared_daemon):
    pytest.importorskip("ai_edge_litert")
    folder = tmp_path_factory.mktemp("misuse")
    (folder / "table.h").write_text(as_c(ROWS))
    program = nnrt.program(tmp_path_factory, nnrt.TESTS / "misuse.c", flags=[f"-I{folder}"])
    lines = call(program, env=shared_daemon.env, cwd=folder).splitlines()
    return dict(zip(ROWS, (line.split(" ", 1) for line in lines), strict=True))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.stage}: {row.calls}")
def test_a_mistake_gives_its_code_and_a_message(outcomes, row):
    code, message = outcomes[row]
    assert int(code) == row.code, message
    assert row.says in message
