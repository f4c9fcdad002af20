// An int8 convolution with a scale for each filter, on the device named in the argument, run in both styles.
//   c++ convolution.cpp $(pkg-config --cflags --libs neural_network_runtime) && TENSORD_NNRT_LOG=1 ./a.out
//   native

#include <neural_network_runtime/neural_network_runtime.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#define NEED(condition) \
  ((condition) ? (void)0 : (std::fprintf(stderr, "failed: %s\n", #condition), std::exit(1)))
#define CHECK(call) NEED((call) == OH_NN_SUCCESS)

namespace {

const std::vector<int32_t> kImageShape = {1, 4, 4, 1};
using Image = std::array<int8_t, 16>;
using Features = std::array<int8_t, 8>;  // 1 x 2 x 2 x 2

struct Builder {
  OH_NNModel *model = OH_NNModel_Construct();
  uint32_t count = 0;

  uint32_t Add(OH_NN_DataType dataType, const std::vector<int32_t> &shape) {
    NN_TensorDesc *description = OH_NNTensorDesc_Create();
    CHECK(OH_NNTensorDesc_SetDataType(description, dataType));
    CHECK(OH_NNTensorDesc_SetShape(description, shape.data(), shape.size()));
    CHECK(OH_NNModel_AddTensorToModel(model, description));
    CHECK(OH_NNTensorDesc_Destroy(&description));
    return count++;
  }

  template <typename T>
  uint32_t Constant(OH_NN_DataType dataType, const std::vector<int32_t> &shape, const std::vector<T> &values,
                    OH_NN_TensorType type = OH_NN_TENSOR) {
    uint32_t index = Add(dataType, shape);
    CHECK(OH_NNModel_SetTensorType(model, index, type));
    CHECK(OH_NNModel_SetTensorData(model, index, values.data(), values.size() * sizeof(T)));
    return index;
  }

  uint32_t Quantize(uint32_t index, const std::vector<double> &scales, int32_t zeroPoint) {
    const std::vector<int32_t> zeroPoints(scales.size(), zeroPoint);
    const std::vector<uint32_t> bits(scales.size(), 8);
    NN_QuantParam *parameters = OH_NNQuantParam_Create();
    CHECK(OH_NNQuantParam_SetScales(parameters, scales.data(), scales.size()));
    CHECK(OH_NNQuantParam_SetZeroPoints(parameters, zeroPoints.data(), zeroPoints.size()));
    CHECK(OH_NNQuantParam_SetNumBits(parameters, bits.data(), bits.size()));
    CHECK(OH_NNModel_SetTensorQuantParams(model, index, parameters));
    CHECK(OH_NNQuantParam_Destroy(&parameters));
    return index;
  }
};

OH_NNModel *BuildModel() {
  const std::vector<int8_t> filters = {-1, 0, 1, -2, 0, 2, -1, 0, 1,   // Edges.
                                       1,  2, 1, 2,  4, 2, 1,  2, 1};  // Blur.
  Builder b;
  uint32_t operands[] = {
      b.Quantize(b.Add(OH_NN_INT8, kImageShape), {0.5}, -3),
      b.Quantize(b.Constant(OH_NN_INT8, {2, 3, 3, 1}, filters), {0.25, 0.0625}, 0),
      b.Constant<int32_t>(OH_NN_INT32, {2}, {40, -64}),  // In steps of the image's scale times the filter's.
  };
  uint32_t options[] = {
      b.Constant<int64_t>(OH_NN_INT64, {2}, {2, 2}, OH_NN_CONV2D_STRIDES),
      b.Constant<int8_t>(OH_NN_INT8, {1}, {0}, OH_NN_CONV2D_PAD_MODE),  // Same.
  };
  uint32_t result = b.Quantize(b.Add(OH_NN_INT8, {1, 2, 2, 2}), {0.7}, 5);

  const OH_NN_UInt32Array attributes = {options, 2}, inputs = {operands, 3}, image = {operands, 1};
  const OH_NN_UInt32Array outputs = {&result, 1};
  CHECK(OH_NNModel_AddOperation(b.model, OH_NN_OPS_CONV2D, &attributes, &inputs, &outputs));
  CHECK(OH_NNModel_SpecifyInputsAndOutputs(b.model, &image, &outputs));
  CHECK(OH_NNModel_Finish(b.model));
  return b.model;
}

size_t FindDevice(const char *wanted) {
  const size_t *devices = nullptr;
  uint32_t count = 0;
  CHECK(OH_NNDevice_GetAllDevicesID(&devices, &count));
  for (uint32_t i = 0; i < count; i++) {
    const char *name = nullptr;
    CHECK(OH_NNDevice_GetName(devices[i], &name));
    if (std::strcmp(name, wanted) == 0) {
      return devices[i];
    }
  }
  std::fprintf(stderr, "no such device is available; `tensord devices` lists them\n");
  std::exit(1);
}

Features RunOnTensors(OH_NNExecutor *executor, size_t device, const Image &image) {
  NN_TensorDesc *imageDescription = OH_NNExecutor_CreateInputTensorDesc(executor, 0);
  NN_TensorDesc *resultDescription = OH_NNExecutor_CreateOutputTensorDesc(executor, 0);
  NN_Tensor *input = OH_NNTensor_Create(device, imageDescription);
  NN_Tensor *output = OH_NNTensor_Create(device, resultDescription);
  NEED(input && output);
  std::memcpy(OH_NNTensor_GetDataBuffer(input), image.data(), image.size());
  CHECK(OH_NNExecutor_RunSync(executor, &input, 1, &output, 1));
  Features features;
  std::memcpy(features.data(), OH_NNTensor_GetDataBuffer(output), features.size());
  CHECK(OH_NNTensor_Destroy(&input));
  CHECK(OH_NNTensor_Destroy(&output));
  CHECK(OH_NNTensorDesc_Destroy(&imageDescription));
  CHECK(OH_NNTensorDesc_Destroy(&resultDescription));
  return features;
}

Features RunOnMemory(OH_NNExecutor *executor, const Image &image) {
  const OH_NN_Tensor description = {OH_NN_INT8, 4, kImageShape.data(), nullptr, OH_NN_TENSOR};
  Features features;
  OH_NN_Memory *input = OH_NNExecutor_AllocateInputMemory(executor, 0, image.size());
  NEED(input);
  std::memcpy(input->data, image.data(), image.size());
  CHECK(OH_NNExecutor_SetInputWithMemory(executor, 0, &description, input));
  CHECK(OH_NNExecutor_SetOutput(executor, 0, features.data(), features.size()));
  CHECK(OH_NNExecutor_Run(executor));
  OH_NNExecutor_DestroyInputMemory(executor, 0, &input);
  return features;
}

void Print(const char *style, const Features &features) {
  std::printf("%s:", style);
  for (int8_t value : features) {
    std::printf(" %d", value);
  }
  std::printf("\n");
}

}  // namespace

int main(int argc, char **argv) {
  size_t device = FindDevice(argc > 1 ? argv[1] : "auto");
  OH_NNModel *model = BuildModel();
  OH_NNCompilation *compilation = OH_NNCompilation_Construct(model);
  CHECK(OH_NNCompilation_SetDevice(compilation, device));
  CHECK(OH_NNCompilation_Build(compilation));
  OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
  NEED(executor);

  const Image image = {-60, -20, 30, 90, -50, 0, 45, 100, -35, 10, 70, 120, -10, 25, 80, 127};
  Print("RunSync", RunOnTensors(executor, device, image));
  Print("Run", RunOnMemory(executor, image));

  OH_NNExecutor_Destroy(&executor);
  OH_NNCompilation_Destroy(&compilation);
  OH_NNModel_Destroy(&model);
  return 0;
}
