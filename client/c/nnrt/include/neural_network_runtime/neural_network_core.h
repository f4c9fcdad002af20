// NNRt's devices, compilations, tensors and executors, served by the tensord daemon.
//
// Throughout this header and neural_network_runtime.h:
// - A null argument gives OH_NN_INVALID_PARAMETER, or NULL from a function that returns a pointer.
// - Where a function stores a pointer through an argument, that pointer must be NULL beforehand.
// - A Destroy function sets the handle to NULL.
// - Each failure leaves a message; see tensord_nnrt.h.
// - Different objects can be used from different threads at once. So can one executor, whose runs then take
//   turns. Any other object is for one thread at a time, and nothing may be destroyed while a call uses it.

#ifndef NEURAL_NETWORK_CORE_H
#define NEURAL_NETWORK_CORE_H

#include "neural_network_runtime_type.h"

#ifdef __cplusplus
extern "C" {
#endif

// Devices. The first is "auto", which picks a device for each model; the ID 0 also stands for it. The others
// are those that `tensord devices` shows as available. An ID follows from the device's name, so it can be
// stored.

// The array lasts until this thread's next call.
OH_NN_ReturnCode OH_NNDevice_GetAllDevicesID(const size_t **allDevicesID, uint32_t *deviceCount);
// The name lasts as long as the process. An unknown ID gives OH_NN_FAILED.
OH_NN_ReturnCode OH_NNDevice_GetName(size_t deviceID, const char **name);
// An unknown ID gives OH_NN_INVALID_PARAMETER.
OH_NN_ReturnCode OH_NNDevice_GetType(size_t deviceID, OH_NN_DeviceType *deviceType);

// Compilations. A buffer is borrowed until OH_NNCompilation_Build returns. A model may be destroyed at once.
// The setters only record, so a bad value is reported by the build. After it they are
// OH_NN_OPERATION_FORBIDDEN.

OH_NNCompilation *OH_NNCompilation_Construct(const OH_NNModel *model);
// An offline model is any model file that the daemon can run, such as .tflite or .onnx.
OH_NNCompilation *OH_NNCompilation_ConstructWithOfflineModelFile(const char *modelPath);
OH_NNCompilation *OH_NNCompilation_ConstructWithOfflineModelBuffer(const void *modelBuffer, size_t modelSize);
// Has no model, and takes it from OH_NNCompilation_SetCache or OH_NNCompilation_ImportCacheFromBuffer.
OH_NNCompilation *OH_NNCompilation_ConstructForCache(void);

OH_NN_ReturnCode OH_NNCompilation_SetDevice(OH_NNCompilation *compilation, size_t deviceID);
// LOW keeps the model to one run at a time. HIGH and EXTREME give each executor a burst, which is the
// quickest way to the worker.
OH_NN_ReturnCode OH_NNCompilation_SetPerformanceMode(OH_NNCompilation *compilation,
                                                     OH_NN_PerformanceMode performanceMode);
OH_NN_ReturnCode OH_NNCompilation_SetPriority(OH_NNCompilation *compilation, OH_NN_Priority priority);
// Computes a float32 model at half precision. Where the device cannot, the build gives
// OH_NN_UNAVALIDABLE_DEVICE.
OH_NN_ReturnCode OH_NNCompilation_EnableFloat16(OH_NNCompilation *compilation, bool enableFloat16);
// Sets a key of tensord's model configuration to a value in text, such as "threads" to "2". The size may
// count a terminating zero or not.
OH_NN_ReturnCode OH_NNCompilation_AddExtensionConfig(OH_NNCompilation *compilation, const char *configName,
                                                     const void *configValue, const size_t configValueSize);

// Keeps the built model in a directory, which must exist and holds one model for each device. The build
// finds:
//   nothing, or a lower version   compiles, and saves the result under `version`
//   this version                  loads it if the compilation has no model; otherwise compiles that model,
//   and
//                                 replaces a cache that differs
//   a higher version              OH_NN_INVALID_PARAMETER
//   a damaged or unreadable file  OH_NN_INVALID_FILE
//   no such directory             OH_NN_INVALID_PATH
// The version UINT32_MAX is reserved.
OH_NN_ReturnCode OH_NNCompilation_SetCache(OH_NNCompilation *compilation, const char *cachePath,
                                           uint32_t version);
// Takes what OH_NNCompilation_ExportCacheToBuffer wrote, for a compilation that has no model.
OH_NN_ReturnCode OH_NNCompilation_ImportCacheFromBuffer(OH_NNCompilation *compilation, const void *buffer,
                                                        size_t modelSize);

// Can be called once, whether it succeeds or not.
OH_NN_ReturnCode OH_NNCompilation_Build(OH_NNCompilation *compilation);

// Writes the built model to `buffer`, despite its const. Sets *modelSize to the bytes needed, also where
// `length` is too small and the result is OH_NN_INVALID_PARAMETER.
OH_NN_ReturnCode OH_NNCompilation_ExportCacheToBuffer(OH_NNCompilation *compilation, const void *buffer,
                                                      size_t length, size_t *modelSize);
// Its executors go on working.
void OH_NNCompilation_Destroy(OH_NNCompilation **compilation);

// Descriptions. A setter copies its argument, and a getter lends a pointer into the description.

NN_TensorDesc *OH_NNTensorDesc_Create(void);
OH_NN_ReturnCode OH_NNTensorDesc_Destroy(NN_TensorDesc **tensorDesc);
OH_NN_ReturnCode OH_NNTensorDesc_SetName(NN_TensorDesc *tensorDesc, const char *name);
OH_NN_ReturnCode OH_NNTensorDesc_GetName(const NN_TensorDesc *tensorDesc, const char **name);
OH_NN_ReturnCode OH_NNTensorDesc_SetDataType(NN_TensorDesc *tensorDesc, OH_NN_DataType dataType);
OH_NN_ReturnCode OH_NNTensorDesc_GetDataType(const NN_TensorDesc *tensorDesc, OH_NN_DataType *dataType);
// From 1 to 10 sizes, with -1 for a dynamic one.
OH_NN_ReturnCode OH_NNTensorDesc_SetShape(NN_TensorDesc *tensorDesc, const int32_t *shape,
                                          size_t shapeLength);
OH_NN_ReturnCode OH_NNTensorDesc_GetShape(const NN_TensorDesc *tensorDesc, int32_t **shape,
                                          size_t *shapeLength);
OH_NN_ReturnCode OH_NNTensorDesc_SetFormat(NN_TensorDesc *tensorDesc, OH_NN_Format format);
OH_NN_ReturnCode OH_NNTensorDesc_GetFormat(const NN_TensorDesc *tensorDesc, OH_NN_Format *format);
// For a dynamic shape, these two store 0 and give OH_NN_DYNAMIC_SHAPE.
OH_NN_ReturnCode OH_NNTensorDesc_GetElementCount(const NN_TensorDesc *tensorDesc, size_t *elementCount);
OH_NN_ReturnCode OH_NNTensorDesc_GetByteSize(const NN_TensorDesc *tensorDesc, size_t *byteSize);

// Tensors. Each copies its description, holds at most 1 GiB, and serves executors on any device.

// Zeroed, and as large as the description, whose shape must be static.
NN_Tensor *OH_NNTensor_Create(size_t deviceID, NN_TensorDesc *tensorDesc);
// Zeroed, and at least as large as the description. For a dynamic shape, any size will do.
NN_Tensor *OH_NNTensor_CreateWithSize(size_t deviceID, NN_TensorDesc *tensorDesc, size_t size);
// The data are the bytes [offset, size) of `fd`, which stays the caller's to close. The daemon uses them in
// place if they are another tensor's, a dma-buf or a sealed memfd, at a multiple of 64. Else each run copies
// them.
NN_Tensor *OH_NNTensor_CreateWithFd(size_t deviceID, NN_TensorDesc *tensorDesc, int fd, size_t size,
                                    size_t offset);
OH_NN_ReturnCode OH_NNTensor_Destroy(NN_Tensor **tensor);
// The tensor's own description: do not destroy it. Set a dynamic input's shape there before a run.
NN_TensorDesc *OH_NNTensor_GetTensorDesc(const NN_Tensor *tensor);
// The first element; the offset has been added.
void *OH_NNTensor_GetDataBuffer(const NN_Tensor *tensor);
// Do not close it, unless you gave it to OH_NNTensor_CreateWithFd.
OH_NN_ReturnCode OH_NNTensor_GetFd(const NN_Tensor *tensor, int *fd);
OH_NN_ReturnCode OH_NNTensor_GetSize(const NN_Tensor *tensor, size_t *size);
OH_NN_ReturnCode OH_NNTensor_GetOffset(const NN_Tensor *tensor, size_t *offset);

// Executors. An index counts the model's inputs, or its outputs, from 0.

// NULL unless the compilation has been built.
OH_NNExecutor *OH_NNExecutor_Construct(OH_NNCompilation *compilation);
// Waits for its asynchronous runs and their callbacks, unless one of those callbacks is the caller.
void OH_NNExecutor_Destroy(OH_NNExecutor **executor);

OH_NN_ReturnCode OH_NNExecutor_GetInputCount(const OH_NNExecutor *executor, size_t *inputCount);
OH_NN_ReturnCode OH_NNExecutor_GetOutputCount(const OH_NNExecutor *executor, size_t *outputCount);
// These two make a description for you to destroy. An output's has the shape of the latest run.
NN_TensorDesc *OH_NNExecutor_CreateInputTensorDesc(const OH_NNExecutor *executor, size_t index);
NN_TensorDesc *OH_NNExecutor_CreateOutputTensorDesc(const OH_NNExecutor *executor, size_t index);
// A dynamic size ranges from 1 to INT32_MAX; memory is its real limit. The arrays last as long as the
// executor. The two pointers need not be null, so they can be used again.
OH_NN_ReturnCode OH_NNExecutor_GetInputDimRange(const OH_NNExecutor *executor, size_t index,
                                                size_t **minInputDims, size_t **maxInputDims,
                                                size_t *shapeLength);
// The shape of the latest run, or before any the model's. The next run overwrites it.
OH_NN_ReturnCode OH_NNExecutor_GetOutputShape(OH_NNExecutor *executor, uint32_t outputIndex, int32_t **shape,
                                              uint32_t *shapeLength);

// Runs the model, and writes each output's real shape to its tensor's description.
OH_NN_ReturnCode OH_NNExecutor_RunSync(OH_NNExecutor *executor, NN_Tensor *inputTensor[], size_t inputCount,
                                       NN_Tensor *outputTensor[], size_t outputCount);

// The callbacks come on a thread of the executor's, one at a time. They may call any function, such as
// OH_NNExecutor_RunAsync for the next frame. A run keeps those that were set when it was started.
OH_NN_ReturnCode OH_NNExecutor_SetOnRunDone(OH_NNExecutor *executor, NN_OnRunDone onRunDone);
OH_NN_ReturnCode OH_NNExecutor_SetOnServiceDied(OH_NNExecutor *executor, NN_OnServiceDied onServiceDied);

// Queues a run and returns. Up to 64 can be unfinished, and they end in order. If this succeeds,
// NN_OnRunDone, which must be set, is called exactly once, and the tensors are the run's until then.
// `timeout` is in milliseconds from now. `userData` cannot be NULL.
OH_NN_ReturnCode OH_NNExecutor_RunAsync(OH_NNExecutor *executor, NN_Tensor *inputTensor[], size_t inputCount,
                                        NN_Tensor *outputTensor[], size_t outputCount, int32_t timeout,
                                        void *userData);

#ifdef __cplusplus
}
#endif

#endif
