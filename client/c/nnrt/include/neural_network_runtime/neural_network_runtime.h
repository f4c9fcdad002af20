// NNRt's model builder, and the executor functions of API 9. The rules at the top of neural_network_core.h
// apply.

#ifndef NEURAL_NETWORK_RUNTIME_H
#define NEURAL_NETWORK_RUNTIME_H

#include "neural_network_core.h"
#include "neural_network_runtime_type.h"

#ifdef __cplusplus
extern "C" {
#endif

// Quantization: real = scale * (q - zeroPoint). The three arrays are copied, and must end up equally long:
// one element, or one for each channel. Every bit width is 8.

NN_QuantParam *OH_NNQuantParam_Create(void);
OH_NN_ReturnCode OH_NNQuantParam_SetScales(NN_QuantParam *quantParams, const double *scales,
                                           size_t quantCount);
OH_NN_ReturnCode OH_NNQuantParam_SetZeroPoints(NN_QuantParam *quantParams, const int32_t *zeroPoints,
                                               size_t quantCount);
OH_NN_ReturnCode OH_NNQuantParam_SetNumBits(NN_QuantParam *quantParams, const uint32_t *numBits,
                                            size_t quantCount);
OH_NN_ReturnCode OH_NNQuantParam_Destroy(NN_QuantParam **quantParams);

// Models. Tensors are numbered from 0 as they are added. Every argument is copied, and a call that fails
// changes nothing. After OH_NNModel_Finish, any change is OH_NN_OPERATION_FORBIDDEN. Only
// OH_NNModel_GetAvailableOperations needs the daemon.

OH_NNModel *OH_NNModel_Construct(void);
void OH_NNModel_Destroy(OH_NNModel **model);

// A description without a shape adds a scalar.
OH_NN_ReturnCode OH_NNModel_AddTensorToModel(OH_NNModel *model, const NN_TensorDesc *tensorDesc);
// The API 9 form, which also sets the type and the quantization.
OH_NN_ReturnCode OH_NNModel_AddTensor(OH_NNModel *model, const OH_NN_Tensor *tensor);
// Makes a tensor of static shape a constant, once. `length` is exactly its size in bytes.
OH_NN_ReturnCode OH_NNModel_SetTensorData(OH_NNModel *model, uint32_t index, const void *dataBuffer,
                                          size_t length);
OH_NN_ReturnCode OH_NNModel_SetTensorQuantParams(OH_NNModel *model, uint32_t index,
                                                 NN_QuantParam *quantParam);
OH_NN_ReturnCode OH_NNModel_SetTensorType(OH_NNModel *model, uint32_t index, OH_NN_TensorType tensorType);

// `paramIndices` names the attributes: tensors that already have their type and data. The rest take defaults.
OH_NN_ReturnCode OH_NNModel_AddOperation(OH_NNModel *model, OH_NN_OperationType op,
                                         const OH_NN_UInt32Array *paramIndices,
                                         const OH_NN_UInt32Array *inputIndices,
                                         const OH_NN_UInt32Array *outputIndices);
// Once, with 1 to 200 of each. Their order here is their index on an executor.
OH_NN_ReturnCode OH_NNModel_SpecifyInputsAndOutputs(OH_NNModel *model, const OH_NN_UInt32Array *inputIndices,
                                                    const OH_NN_UInt32Array *outputIndices);
OH_NN_ReturnCode OH_NNModel_Finish(OH_NNModel *model);

// For each operation of a finished model, whether the device can run it. The array lasts until the next such
// call on this model, or its end.
OH_NN_ReturnCode OH_NNModel_GetAvailableOperations(OH_NNModel *model, size_t deviceID,
                                                   const bool **isSupported, uint32_t *opCount);

// Running in the style of API 9: set every input and output, then run. What is set stays for later runs.
// `tensor` gives an input's data type and its shape for the run. A buffer may be longer than needed.

// Copies the data now.
OH_NN_ReturnCode OH_NNExecutor_SetInput(OH_NNExecutor *executor, uint32_t inputIndex,
                                        const OH_NN_Tensor *tensor, const void *dataBuffer, size_t length);
// Each run copies the output to the buffer, or gives OH_NN_INVALID_PARAMETER if it does not fit.
OH_NN_ReturnCode OH_NNExecutor_SetOutput(OH_NNExecutor *executor, uint32_t outputIndex, void *dataBuffer,
                                         size_t length);

// Zeroed memory that a run reads or writes in place. What is left of it goes with the executor.
OH_NN_Memory *OH_NNExecutor_AllocateInputMemory(OH_NNExecutor *executor, uint32_t inputIndex, size_t length);
OH_NN_Memory *OH_NNExecutor_AllocateOutputMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                                 size_t length);
// These two do nothing unless executor and index are those of the allocation. A port that was set to the
// memory must be set again.
void OH_NNExecutor_DestroyInputMemory(OH_NNExecutor *executor, uint32_t inputIndex, OH_NN_Memory **memory);
void OH_NNExecutor_DestroyOutputMemory(OH_NNExecutor *executor, uint32_t outputIndex, OH_NN_Memory **memory);

// The memory may come from any executor, so that one model's output is another's input.
OH_NN_ReturnCode OH_NNExecutor_SetInputWithMemory(OH_NNExecutor *executor, uint32_t inputIndex,
                                                  const OH_NN_Tensor *tensor, const OH_NN_Memory *memory);
OH_NN_ReturnCode OH_NNExecutor_SetOutputWithMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                                   const OH_NN_Memory *memory);

OH_NN_ReturnCode OH_NNExecutor_Run(OH_NNExecutor *executor);

#ifdef __cplusplus
}
#endif

#endif
