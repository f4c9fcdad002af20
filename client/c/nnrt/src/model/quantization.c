#include <inttypes.h>
#include <stdlib.h>

#include "model/model.h"

NN_QuantParam *OH_NNQuantParam_Create(void) { return allocate(1, sizeof(NN_QuantParam)); }

// Frees `old` and returns a copy of `items`, or fails and returns `old`.
static void *replaced(void *old, size_t *old_count, const void *items, size_t count, size_t size,
                      OH_NN_ReturnCode *code) {
  void *copy = duplicate(items, count, size);
  *code = copy ? OH_NN_SUCCESS : OH_NN_MEMORY_ERROR;
  if (!copy) {
    return old;
  }
  free(old);
  *old_count = count;
  return copy;
}

OH_NN_ReturnCode OH_NNQuantParam_SetScales(NN_QuantParam *quantParams, const double *scales,
                                           size_t quantCount) {
  REQUIRE(quantParams != NULL && scales != NULL && quantCount > 0);
  OH_NN_ReturnCode code;
  quantParams->scales =
      replaced(quantParams->scales, &quantParams->scale_count, scales, quantCount, sizeof *scales, &code);
  return code;
}

OH_NN_ReturnCode OH_NNQuantParam_SetZeroPoints(NN_QuantParam *quantParams, const int32_t *zeroPoints,
                                               size_t quantCount) {
  REQUIRE(quantParams != NULL && zeroPoints != NULL && quantCount > 0);
  OH_NN_ReturnCode code;
  quantParams->zero_points = replaced(quantParams->zero_points, &quantParams->zero_point_count, zeroPoints,
                                      quantCount, sizeof *zeroPoints, &code);
  return code;
}

OH_NN_ReturnCode OH_NNQuantParam_SetNumBits(NN_QuantParam *quantParams, const uint32_t *numBits,
                                            size_t quantCount) {
  REQUIRE(quantParams != NULL && numBits != NULL && quantCount > 0);
  OH_NN_ReturnCode code;
  quantParams->num_bits = replaced(quantParams->num_bits, &quantParams->num_bits_count, numBits, quantCount,
                                   sizeof *numBits, &code);
  return code;
}

OH_NN_ReturnCode OH_NNQuantParam_Destroy(NN_QuantParam **quantParams) {
  REQUIRE(quantParams != NULL && *quantParams != NULL);
  free((*quantParams)->scales);
  free((*quantParams)->zero_points);
  free((*quantParams)->num_bits);
  free(*quantParams);
  *quantParams = NULL;
  return OH_NN_SUCCESS;
}

void free_quantization(Quantization *quantization) {
  free(quantization->scales);
  free(quantization->zero_points);
}

static OH_NN_ReturnCode quantize(Quantization *quantization, size_t count, const double *scales,
                                 const int32_t *zero_points, const uint32_t *num_bits) {
  for (size_t i = 0; i < count; i++) {
    if (num_bits[i] != 8) {
      return INVALID("NNRt quantizes to 8 bits only, but numBits[%zu] is %" PRIu32, i, num_bits[i]);
    }
  }
  Quantization fresh = {count, duplicate(scales, count, sizeof *scales), allocate(count, sizeof(int64_t))};
  if (!fresh.scales || !fresh.zero_points) {
    free_quantization(&fresh);
    return OH_NN_MEMORY_ERROR;
  }
  for (size_t i = 0; i < count; i++) {
    fresh.zero_points[i] = zero_points[i];
  }
  free_quantization(quantization);
  *quantization = fresh;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode quantize_like(Quantization *quantization, const NN_QuantParam *parameters) {
  size_t count = parameters->scale_count;
  if (parameters->zero_point_count != count || parameters->num_bits_count != count) {
    return INVALID("there must be as many scales as zero points and numBits, but there are %zu, %zu and %zu",
                   count, parameters->zero_point_count, parameters->num_bits_count);
  }
  return quantize(quantization, count, parameters->scales, parameters->zero_points, parameters->num_bits);
}

OH_NN_ReturnCode quantize_like_api9(Quantization *quantization, const OH_NN_QuantParam *parameters) {
  if (!parameters->scale || !parameters->zeroPoint || !parameters->numBits) {
    return INVALID("an OH_NN_QuantParam needs all of scale, zeroPoint and numBits");
  }
  return quantize(quantization, parameters->quantCount, parameters->scale, parameters->zeroPoint,
                  parameters->numBits);
}
