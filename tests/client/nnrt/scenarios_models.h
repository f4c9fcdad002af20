// Part of scenarios.c: descriptions, devices, model files, caches and options.

static void check_description(NN_TensorDesc *description, const char *name, OH_NN_Format format) {
  const char *found_name = NULL;
  OH_NN_DataType type;
  OH_NN_Format found_format;
  int32_t *shape = NULL;
  size_t rank, count, size;
  OK(OH_NNTensorDesc_GetName(description, &found_name));
  OK(OH_NNTensorDesc_GetDataType(description, &type));
  OK(OH_NNTensorDesc_GetFormat(description, &found_format));
  OK(OH_NNTensorDesc_GetShape(description, &shape, &rank));
  OK(OH_NNTensorDesc_GetElementCount(description, &count));
  OK(OH_NNTensorDesc_GetByteSize(description, &size));
  NEED(!strcmp(found_name, name) && type == OH_NN_FLOAT32 && found_format == format);
  NEED(rank == 2 && shape[0] == 2 && shape[1] == 3 && count == 6 && size == 24);
  OK(OH_NNTensorDesc_Destroy(&description));
}

// relu(image + other), from one description whose name is not changed for the last three tensors.
static OH_NNModel *two_operations(void) {
  OH_NNModel *model = OH_NNModel_Construct();
  NN_TensorDesc *description = OH_NNTensorDesc_Create();
  OK(OH_NNTensorDesc_SetDataType(description, OH_NN_FLOAT32));
  OK(OH_NNTensorDesc_SetShape(description, SHAPE(2, 3)));
  for (int i = 0; i < 4; i++) {
    OK(OH_NNTensorDesc_SetName(description, i ? "other" : "image"));
    OK(OH_NNTensorDesc_SetFormat(description, i ? OH_NN_FORMAT_ND : OH_NN_FORMAT_NHWC));
    OK(OH_NNModel_AddTensorToModel(model, description));
  }
  check_description(description, "other", OH_NN_FORMAT_ND);
  OK(OH_NNModel_AddOperation(model, OH_NN_OPS_ADD, NO_INDICES, INDICES(0, 1), INDICES(2)));
  OK(OH_NNModel_AddOperation(model, OH_NN_OPS_RELU, NO_INDICES, INDICES(2), INDICES(3)));
  OK(OH_NNModel_SpecifyInputsAndOutputs(model, INDICES(0, 1), INDICES(3)));
  OK(OH_NNModel_Finish(model));
  return model;
}

// No device runs the second operation, so auto answers as the device that runs the most.
static void partly_supported(void) {
  OH_NNModel *model = OH_NNModel_Construct();
  for (int i = 0; i < 3; i++) {
    OK(OH_NNModel_AddTensor(model, TENSOR(OH_NN_FLOAT32, 1)));
  }
  OK(OH_NNModel_AddOperation(model, OH_NN_OPS_SIN, NO_INDICES, INDICES(0), INDICES(1)));
  OK(OH_NNModel_AddOperation(model, OH_NN_OPS_ASSERT, NO_INDICES, INDICES(0, 1), INDICES(2)));
  OK(OH_NNModel_SpecifyInputsAndOutputs(model, INDICES(0), INDICES(2)));
  OK(OH_NNModel_Finish(model));
  const bool *supported = NULL;
  uint32_t count;
  OK(OH_NNModel_GetAvailableOperations(model, 0, &supported, &count));
  NEED(count == 2 && supported[0] && !supported[1]);
  OH_NNModel_Destroy(&model);
}

static void descriptions(void) {
  OH_NNModel *model = two_operations();
  OH_NNCompilation *compilation = OH_NNCompilation_Construct(model);
  OH_NNModel_Destroy(&model);  // Before the build, as NNRt's own system tests do.
  OH_NNExecutor *executor = executor_of(compilation);
  check_description(OH_NNExecutor_CreateInputTensorDesc(executor, 0), "image", OH_NN_FORMAT_NHWC);
  check_description(OH_NNExecutor_CreateOutputTensorDesc(executor, 0), "tensor_3", OH_NN_FORMAT_ND);
  OH_NNExecutor_Destroy(&executor);

  NN_Tensor *tensor = make_tensor(OH_NN_INT8, SHAPE(-1), 8);
  size_t count = 1, size = 1;
  OH_NNTensorDesc_GetElementCount(OH_NNTensor_GetTensorDesc(tensor), &count);
  OH_NNTensorDesc_GetByteSize(OH_NNTensor_GetTensorDesc(tensor), &size);
  NEED(count == 0 && size == 0);
  OK(OH_NNTensor_Destroy(&tensor));
}

// Prints each device, and for those named in the arguments whether it runs the two operations.
static void devices(void) {
  const size_t *ids = NULL;
  uint32_t count;
  OK(OH_NNDevice_GetAllDevicesID(&ids, &count));
  for (uint32_t i = 0; i < count; i++) {
    const char *name = NULL;
    OH_NN_DeviceType type;
    OK(OH_NNDevice_GetName(ids[i], &name));
    OK(OH_NNDevice_GetType(ids[i], &type));
    printf("%s %zu %d\n", name, ids[i], type);
  }
  OH_NNModel *model = two_operations();
  for (char **name = arguments; *name; name++) {
    const bool *supported = NULL;
    OK(OH_NNModel_GetAvailableOperations(model, device_named(*name), &supported, &count));
    NEED(count == 2);
    printf("%s:operations %d %d\n", *name, supported[0], supported[1]);
  }
  OH_NNModel_Destroy(&model);
}

// offline MODEL file|buffer INPUTS OUTPUTS: the last two are files of every port's bytes, one after another.
static void offline(void) {
  int fd = open(arguments[0], O_RDONLY);
  size_t size = lseek(fd, 0, SEEK_END);
  void *content = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
  OH_NNExecutor *executor = strcmp(arguments[1], "file")
                                ? executor_of(OH_NNCompilation_ConstructWithOfflineModelBuffer(content, size))
                                : load();
  NEED(!munmap(content, size));
  size_t inputs, outputs;
  OK(OH_NNExecutor_GetInputCount(executor, &inputs));
  OK(OH_NNExecutor_GetOutputCount(executor, &outputs));
  NN_Tensor *tensors[inputs + outputs];
  FILE *from = fopen(arguments[2], "rb"), *to = fopen(arguments[3], "wb");
  for (size_t i = 0; i < inputs + outputs; i++) {
    NN_TensorDesc *description = i < inputs ? OH_NNExecutor_CreateInputTensorDesc(executor, i)
                                            : OH_NNExecutor_CreateOutputTensorDesc(executor, i - inputs);
    NEED(tensors[i] = OH_NNTensor_Create(0, description));
    OK(OH_NNTensorDesc_Destroy(&description));
    OK(OH_NNTensor_GetSize(tensors[i], &size));
    NEED(i >= inputs || fread(integers(tensors[i]), size, 1, from) == 1);
  }
  OK(OH_NNExecutor_RunSync(executor, tensors, inputs, tensors + inputs, outputs));
  for (size_t i = 0; i < inputs + outputs; i++) {
    OK(OH_NNTensor_GetSize(tensors[i], &size));
    NEED(i < inputs || fwrite(integers(tensors[i]), size, 1, to) == 1);
    OK(OH_NNTensor_Destroy(&tensors[i]));
  }
  NEED(!fclose(from) && !fclose(to));
  OH_NNExecutor_Destroy(&executor);
}

// Prints what the model makes of 0, or the code of a failed build.
static void build_and_report(OH_NNCompilation *compilation) {
  OH_NN_ReturnCode code = OH_NNCompilation_Build(compilation);
  OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
  NEED(!executor == (code != OH_NN_SUCCESS));
  printf("%s %d\n", executor ? "gives" : "code", executor ? echo(executor, 0) : (int)code);
  OH_NNExecutor_Destroy(&executor);
  OH_NNCompilation_Destroy(&compilation);
}

// cached MODEL|- DIRECTORY VERSION
static void cached(void) {
  OH_NNCompilation *compilation = strcmp(arguments[0], "-")
                                      ? OH_NNCompilation_ConstructWithOfflineModelFile(arguments[0])
                                      : OH_NNCompilation_ConstructForCache();
  OK(OH_NNCompilation_SetCache(compilation, arguments[1], atoi(arguments[2])));
  build_and_report(compilation);
}

// formats OPERATIONS FORMATS: a chain of (p)ooling, (r)elu and (t)ranspose, over tensors that are N(C)HW,
// N(H)WC or unmarked.
static void formats(void) {
  OH_NNModel *model = OH_NNModel_Construct();
  NN_TensorDesc *description = OH_NNTensorDesc_Create();
  OK(OH_NNTensorDesc_SetDataType(description, OH_NN_FLOAT32));
  OK(OH_NNTensorDesc_SetShape(description, SHAPE(1, 2, 2, 2)));
  uint32_t last = strlen(arguments[0]), permutation = last + 1, kernel = last + 2;
  for (const char *mark = arguments[1]; *mark; mark++) {
    OH_NN_Format format = *mark == 'C'   ? OH_NN_FORMAT_NCHW
                          : *mark == 'H' ? OH_NN_FORMAT_NHWC
                                         : OH_NN_FORMAT_NONE;
    OK(OH_NNTensorDesc_SetFormat(description, format));
    OK(OH_NNModel_AddTensorToModel(model, description));
  }
  OK(OH_NNModel_AddTensor(model, TENSOR(OH_NN_INT32, 4)));
  OK(OH_NNModel_SetTensorData(model, permutation, (int32_t[]){0, 3, 2, 1}, 16));
  OK(OH_NNModel_AddTensor(model, TAGGED(OH_NN_MAX_POOL_KERNEL_SIZE, OH_NN_INT64, 2)));
  OK(OH_NNModel_SetTensorData(model, kernel, (int64_t[]){1, 1}, 16));
  for (uint32_t i = 0; i < last; i++) {
    char kind = arguments[0][i];
    OK(kind == 'p'
           ? OH_NNModel_AddOperation(model, OH_NN_OPS_MAX_POOL, INDICES(kernel), INDICES(i), INDICES(i + 1))
       : kind == 'r' ? OH_NNModel_AddOperation(model, OH_NN_OPS_RELU, NO_INDICES, INDICES(i), INDICES(i + 1))
                     : OH_NNModel_AddOperation(model, OH_NN_OPS_TRANSPOSE, NO_INDICES,
                                               INDICES(i, permutation), INDICES(i + 1)));
  }
  OK(OH_NNModel_SpecifyInputsAndOutputs(model, INDICES(0), INDICES(last)));
  OH_NN_ReturnCode code = OH_NNModel_Finish(model);
  if (code == OH_NN_SUCCESS) {
    OH_NNCompilation *compilation = OH_NNCompilation_Construct(model);
    OK(OH_NNCompilation_Build(compilation));
    OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
    OK(OH_NNTensorDesc_SetFormat(description, OH_NN_FORMAT_NHWC));
    NN_Tensor *input = OH_NNTensor_Create(0, description), *output = OH_NNTensor_Create(0, description);
    code = OH_NNExecutor_RunSync(executor, &input, 1, &output, 1);
    OK(OH_NNTensor_Destroy(&input));
    OK(OH_NNTensor_Destroy(&output));
    OH_NNExecutor_Destroy(&executor);
    OH_NNCompilation_Destroy(&compilation);
  }
  printf("%d %s\n", code, tensord_nnrt_last_error());
  OK(OH_NNTensorDesc_Destroy(&description));
  OH_NNModel_Destroy(&model);
}

static void exported(void) {
  OH_NNCompilation *compilation = OH_NNCompilation_ConstructWithOfflineModelFile(arguments[0]);
  OK(OH_NNCompilation_Build(compilation));
  size_t size = 0, written = 0;
  NEED(OH_NNCompilation_ExportCacheToBuffer(compilation, &(char){0}, 1, &size) == OH_NN_INVALID_PARAMETER);
  char *blob = malloc(size);
  OK(OH_NNCompilation_ExportCacheToBuffer(compilation, blob, size, &written));
  NEED(written == size);
  OH_NNCompilation_Destroy(&compilation);
  for (int i = 0; i < 2; i++) {
    compilation = OH_NNCompilation_ConstructForCache();
    OK(OH_NNCompilation_ImportCacheFromBuffer(compilation, blob, size));
    build_and_report(compilation);
    blob[size / 2] ^= 1;
  }
  free(blob);
}

// options MODEL DEVICE PERFORMANCE FLOAT16
static void options(void) {
  OH_NNCompilation *compilation = OH_NNCompilation_ConstructWithOfflineModelFile(arguments[0]);
  OK(OH_NNCompilation_SetDevice(compilation, device_named(arguments[1])));
  OK(OH_NNCompilation_SetPerformanceMode(compilation, atoi(arguments[2])));
  OK(OH_NNCompilation_EnableFloat16(compilation, atoi(arguments[3])));
  char code[16];
  snprintf(code, sizeof code, "code %d", OH_NNCompilation_Build(compilation));
  OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
  pause_at(code);
  OH_NNExecutor_Destroy(&executor);
  OH_NNCompilation_Destroy(&compilation);
}

// configured MODEL CACHE DEVICE [NAME VALUE]...
static void configured(void) {
  OH_NNCompilation *compilation = OH_NNCompilation_ConstructWithOfflineModelFile(arguments[0]);
  OK(OH_NNCompilation_SetCache(compilation, arguments[1], 1));
  OK(OH_NNCompilation_SetDevice(compilation, device_named(arguments[2])));
  OK(OH_NNCompilation_SetPerformanceMode(compilation, OH_NN_PERFORMANCE_LOW));
  for (char **pair = arguments + 3; *pair; pair += 2) {
    OK(OH_NNCompilation_AddExtensionConfig(compilation, pair[0], pair[1], strlen(pair[1])));
  }
  build_and_report(compilation);
}

// unreachable CODE: all that needs the daemon gives this, and the rest works.
static void unreachable(void) {
  OH_NN_ReturnCode code = atoi(arguments[0]);
  OH_NNModel *model = two_operations();
  OH_NNCompilation *compilation = OH_NNCompilation_Construct(model);
  uint32_t count = 1;
  NEED(OH_NNDevice_GetAllDevicesID(&(const size_t *){NULL}, &count) == code && count == 0);
  NEED(OH_NNModel_GetAvailableOperations(model, 0, &(const bool *){NULL}, &count) == code);
  NEED(OH_NNCompilation_Build(compilation) == code);
  NN_TensorDesc *description = OH_NNTensorDesc_Create();
  OK(OH_NNTensorDesc_SetShape(description, SHAPE(-1)));
  NEED(!OH_NNTensor_CreateWithSize(0, description, 8));
  puts(tensord_nnrt_last_error());
  OK(OH_NNTensorDesc_Destroy(&description));
  OH_NNCompilation_Destroy(&compilation);
  OH_NNModel_Destroy(&model);
}
