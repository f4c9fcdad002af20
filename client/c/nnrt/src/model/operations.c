// What each operation takes. The daemon checks all this again, and much more, but only at the build, and NNRt
// reports these mistakes from OH_NNModel_AddOperation.

#include <inttypes.h>
#include <string.h>

#include "model/model.h"

typedef struct Range {
  uint32_t least, most;
} Range;

typedef struct Signature {
  const char *name;
  Range inputs, outputs;
} Signature;

typedef enum Kind {
  INTEGER,
  INTEGERS,
  REAL,
  REALS,
  FLAG,
  MODE8,
  MODE32,
  ACTIVATION,
  PAD_MODE,
  PAD_LIST
} Kind;

static const struct {
  OH_NN_DataType type;
  uint32_t count;  // 0 for any.
  int choices;     // For an int8 that numbers them from 0, or else 0.
  const char *wanted;
} KINDS[] = {
    [INTEGER] = {OH_NN_INT64, 1, 0, "one int64"},
    [INTEGERS] = {OH_NN_INT64, 0, 0, "int64"},
    [REAL] = {OH_NN_FLOAT32, 1, 0, "one float32"},
    [REALS] = {OH_NN_FLOAT32, 0, 0, "float32"},
    [FLAG] = {OH_NN_BOOL, 1, 0, "one bool"},
    [MODE8] = {OH_NN_INT8, 1, 0, "one int8"},
    [MODE32] = {OH_NN_INT32, 1, 0, "one int32"},
    [ACTIVATION] = {OH_NN_INT8, 1, 3, "one int8 that holds an OH_NN_FuseType"},
    [PAD_MODE] = {OH_NN_INT8, 1, 2, "one int8, 0 for same or 1 for valid"},
    [PAD_LIST] = {OH_NN_INT64, 4, 0, "four int64: top, bottom, left and right"},
};

typedef struct Tag {
  OH_NN_OperationType operation;
  const char *name;
  Kind kind;
} Tag;

#define FIXED(op, inputs, outputs) [OH_NN_OPS_##op] = {#op, {inputs, inputs}, {outputs, outputs}}
#define VARIADIC(op, least_in, most_in, least_out, most_out) \
  [OH_NN_OPS_##op] = {#op, {least_in, most_in}, {least_out, most_out}}
#define TAG(op, name, kind) [OH_NN_##op##_##name] = {OH_NN_OPS_##op, #name, kind}

static const Signature SIGNATURES[] = {
    FIXED(ABS, 1, 1),
    FIXED(ADD, 2, 1),
    FIXED(ALL, 2, 1),
    FIXED(ARG_MAX, 1, 1),
    FIXED(ASSERT, 2, 1),
    FIXED(AVG_POOL, 1, 1),
    FIXED(BATCH_NORM, 5, 1),
    FIXED(BATCH_TO_SPACE_ND, 1, 1),
    FIXED(BIAS_ADD, 2, 1),
    FIXED(BROADCAST_TO, 1, 1),
    FIXED(CAST, 2, 1),
    FIXED(CEIL, 1, 1),
    FIXED(CLIP, 1, 1),
    VARIADIC(CONCAT, 2, MAX_PORTS, 1, 1),
    FIXED(CONSTANT_OF_SHAPE, 1, 1),
    FIXED(CONV2D, 3, 1),
    FIXED(CONV2D_TRANSPOSE, 3, 1),
    FIXED(COS, 1, 1),
    FIXED(CROP, 2, 1),
    FIXED(DEPTHWISE_CONV2D_NATIVE, 3, 1),
    FIXED(DEPTH_TO_SPACE, 1, 1),
    FIXED(DETECTION_POST_PROCESS, 3, 4),
    FIXED(DIV, 2, 1),
    FIXED(ELTWISE, 2, 1),
    FIXED(EQUAL, 2, 1),
    FIXED(ERF, 1, 1),
    FIXED(EXP, 1, 1),
    FIXED(EXPAND_DIMS, 2, 1),
    FIXED(FILL, 2, 1),
    FIXED(FLATTEN, 1, 1),
    FIXED(FLOOR, 1, 1),
    VARIADIC(FULL_CONNECTION, 2, 3, 1, 1),
    FIXED(GATHER, 3, 1),
    FIXED(GATHER_ND, 2, 1),
    FIXED(GELU, 1, 1),
    FIXED(GREATER, 2, 1),
    FIXED(GREATER_EQUAL, 2, 1),
    FIXED(HARD_SIGMOID, 1, 1),
    FIXED(HSWISH, 1, 1),
    FIXED(INSTANCE_NORM, 3, 1),
    FIXED(L2_NORMALIZE, 1, 1),
    FIXED(LAYER_NORM, 3, 1),
    FIXED(LEAKY_RELU, 1, 1),
    FIXED(LESS, 2, 1),
    FIXED(LESS_EQUAL, 2, 1),
    FIXED(LOG, 1, 1),
    FIXED(LOGICAL_AND, 2, 1),
    FIXED(LOGICAL_NOT, 1, 1),
    FIXED(LOGICAL_OR, 2, 1),
    FIXED(LOG_SOFTMAX, 1, 1),
    FIXED(LRN, 1, 1),
    FIXED(LSTM, 6, 3),
    FIXED(MATMUL, 2, 1),
    FIXED(MAXIMUM, 2, 1),
    FIXED(MAX_POOL, 1, 1),
    FIXED(MINIMUM, 2, 1),
    FIXED(MOD, 2, 1),
    FIXED(MUL, 2, 1),
    FIXED(NEG, 1, 1),
    FIXED(NOT_EQUAL, 2, 1),
    FIXED(ONE_HOT, 4, 1),
    FIXED(PAD, 2, 1),
    FIXED(POW, 2, 1),
    FIXED(PRELU, 2, 1),
    FIXED(QUANT_DTYPE_CAST, 1, 1),
    FIXED(RANGE, 1, 1),
    FIXED(RANK, 1, 1),
    FIXED(RECIPROCAL, 1, 1),
    FIXED(REDUCE_ALL, 2, 1),
    FIXED(REDUCE_L2, 2, 1),
    FIXED(REDUCE_MAX, 2, 1),
    FIXED(REDUCE_MEAN, 2, 1),
    FIXED(REDUCE_MIN, 2, 1),
    FIXED(REDUCE_PROD, 2, 1),
    FIXED(REDUCE_SUM, 2, 1),
    FIXED(RELU, 1, 1),
    FIXED(RELU6, 1, 1),
    FIXED(RESHAPE, 2, 1),
    FIXED(RESIZE_BILINEAR, 1, 1),
    FIXED(ROUND, 1, 1),
    FIXED(RSQRT, 1, 1),
    FIXED(SCALE, 3, 1),
    FIXED(SCATTER_ND, 3, 1),
    FIXED(SELECT, 3, 1),
    FIXED(SHAPE, 1, 1),
    FIXED(SIGMOID, 1, 1),
    FIXED(SIN, 1, 1),
    FIXED(SLICE, 3, 1),
    FIXED(SOFTMAX, 1, 1),
    FIXED(SPACE_TO_BATCH_ND, 1, 1),
    FIXED(SPACE_TO_DEPTH, 1, 1),
    FIXED(SPARSE_TO_DENSE, 3, 1),
    VARIADIC(SPLIT, 1, 1, 1, MAX_PORTS),
    FIXED(SQRT, 1, 1),
    FIXED(SQUARE, 1, 1),
    FIXED(SQUARED_DIFFERENCE, 2, 1),
    FIXED(SQUEEZE, 1, 1),
    VARIADIC(STACK, 2, MAX_PORTS, 1, 1),
    FIXED(STRIDED_SLICE, 4, 1),
    FIXED(SUB, 2, 1),
    FIXED(SWISH, 1, 1),
    FIXED(TANH, 1, 1),
    FIXED(TILE, 2, 1),
    FIXED(TOP_K, 2, 2),
    FIXED(TRANSPOSE, 2, 1),
    FIXED(UNSQUEEZE, 1, 1),
    VARIADIC(UNSTACK, 1, 1, 1, MAX_PORTS),
    FIXED(WHERE, 3, 1),
};

static const Tag TAGS[] = {
    TAG(ADD, ACTIVATIONTYPE, ACTIVATION),
    TAG(ALL, KEEP_DIMS, INTEGER),
    TAG(ARG_MAX, AXIS, INTEGER),
    TAG(ARG_MAX, KEEPDIMS, FLAG),
    TAG(ARG_MAX, TOP_K, INTEGER),
    TAG(ARG_MAX, OUT_MAX_VALUE, FLAG),
    TAG(ASSERT, SUMMARIZE, INTEGER),
    TAG(AVG_POOL, KERNEL_SIZE, INTEGERS),
    TAG(AVG_POOL, STRIDE, INTEGERS),
    TAG(AVG_POOL, PAD_MODE, PAD_MODE),
    TAG(AVG_POOL, PAD, PAD_LIST),
    TAG(AVG_POOL, ACTIVATION_TYPE, ACTIVATION),
    TAG(AVG_POOL, ROUND_MODE, MODE32),
    TAG(AVG_POOL, GLOBAL, FLAG),
    TAG(BATCH_NORM, EPSILON, REAL),
    TAG(BATCH_TO_SPACE_ND, BLOCKSIZE, INTEGERS),
    TAG(BATCH_TO_SPACE_ND, CROPS, INTEGERS),
    TAG(BROADCAST_TO, SHAPE, INTEGERS),
    TAG(CLIP, MAX, REAL),
    TAG(CLIP, MIN, REAL),
    TAG(CONCAT, AXIS, INTEGER),
    TAG(CONSTANT_OF_SHAPE, DATA_TYPE, INTEGER),
    TAG(CONSTANT_OF_SHAPE, VALUE, REAL),
    TAG(CONV2D, STRIDES, INTEGERS),
    TAG(CONV2D, PAD, PAD_LIST),
    TAG(CONV2D, DILATION, INTEGERS),
    TAG(CONV2D, PAD_MODE, PAD_MODE),
    TAG(CONV2D, ACTIVATION_TYPE, ACTIVATION),
    TAG(CONV2D, GROUP, INTEGER),
    TAG(CONV2D_TRANSPOSE, STRIDES, INTEGERS),
    TAG(CONV2D_TRANSPOSE, PAD, PAD_LIST),
    TAG(CONV2D_TRANSPOSE, DILATION, INTEGERS),
    TAG(CONV2D_TRANSPOSE, OUTPUT_PADDINGS, INTEGERS),
    TAG(CONV2D_TRANSPOSE, PAD_MODE, PAD_MODE),
    TAG(CONV2D_TRANSPOSE, ACTIVATION_TYPE, ACTIVATION),
    TAG(CONV2D_TRANSPOSE, GROUP, INTEGER),
    TAG(CROP, AXIS, INTEGER),
    TAG(CROP, OFFSET, INTEGERS),
    TAG(DEPTHWISE_CONV2D_NATIVE, STRIDES, INTEGERS),
    TAG(DEPTHWISE_CONV2D_NATIVE, PAD, PAD_LIST),
    TAG(DEPTHWISE_CONV2D_NATIVE, DILATION, INTEGERS),
    TAG(DEPTHWISE_CONV2D_NATIVE, PAD_MODE, PAD_MODE),
    TAG(DEPTHWISE_CONV2D_NATIVE, ACTIVATION_TYPE, ACTIVATION),
    TAG(DEPTH_TO_SPACE, BLOCK_SIZE, INTEGER),
    TAG(DEPTH_TO_SPACE, MODE, MODE32),
    TAG(DETECTION_POST_PROCESS, INPUT_SIZE, INTEGER),
    TAG(DETECTION_POST_PROCESS, SCALE, REALS),
    TAG(DETECTION_POST_PROCESS, NMS_IOU_THRESHOLD, REAL),
    TAG(DETECTION_POST_PROCESS, NMS_SCORE_THRESHOLD, REAL),
    TAG(DETECTION_POST_PROCESS, MAX_DETECTIONS, INTEGER),
    TAG(DETECTION_POST_PROCESS, DETECTIONS_PER_CLASS, INTEGER),
    TAG(DETECTION_POST_PROCESS, MAX_CLASSES_PER_DETECTION, INTEGER),
    TAG(DETECTION_POST_PROCESS, NUM_CLASSES, INTEGER),
    TAG(DETECTION_POST_PROCESS, USE_REGULAR_NMS, FLAG),
    TAG(DETECTION_POST_PROCESS, OUT_QUANTIZED, FLAG),
    TAG(DIV, ACTIVATIONTYPE, ACTIVATION),
    TAG(ELTWISE, MODE, MODE8),
    TAG(EXP, BASE, REAL),
    TAG(EXP, SCALE, REAL),
    TAG(EXP, SHIFT, REAL),
    TAG(FLATTEN, AXIS, INTEGER),
    TAG(FULL_CONNECTION, AXIS, INTEGER),
    TAG(FULL_CONNECTION, ACTIVATIONTYPE, ACTIVATION),
    TAG(FULL_CONNECTION, HAS_BIAS, FLAG),
    TAG(FULL_CONNECTION, USE_AXIS, FLAG),
    TAG(GELU, APPROXIMATE, FLAG),
    TAG(INSTANCE_NORM, EPSILON, REAL),
    TAG(L2_NORMALIZE, AXIS, INTEGERS),
    TAG(L2_NORMALIZE, EPSILON, REAL),
    TAG(L2_NORMALIZE, ACTIVATION_TYPE, ACTIVATION),
    TAG(LAYER_NORM, BEGIN_NORM_AXIS, INTEGER),
    TAG(LAYER_NORM, EPSILON, REAL),
    TAG(LAYER_NORM, BEGIN_PARAM_AXIS, INTEGER),
    TAG(LAYER_NORM, ELEMENTWISE_AFFINE, FLAG),
    TAG(LEAKY_RELU, NEGATIVE_SLOPE, REAL),
    TAG(LOG_SOFTMAX, AXIS, INTEGER),
    TAG(LRN, DEPTH_RADIUS, INTEGER),
    TAG(LRN, BIAS, REAL),
    TAG(LRN, ALPHA, REAL),
    TAG(LRN, BETA, REAL),
    TAG(LRN, NORM_REGION, MODE32),
    TAG(LSTM, BIDIRECTIONAL, FLAG),
    TAG(LSTM, HAS_BIAS, FLAG),
    TAG(LSTM, INPUT_SIZE, INTEGER),
    TAG(LSTM, HIDDEN_SIZE, INTEGER),
    TAG(LSTM, NUM_LAYERS, INTEGER),
    TAG(LSTM, NUM_DIRECTIONS, INTEGER),
    TAG(LSTM, DROPOUT, REAL),
    TAG(LSTM, ZONEOUT_CELL, REAL),
    TAG(LSTM, ZONEOUT_HIDDEN, REAL),
    TAG(LSTM, PROJ_SIZE, INTEGER),
    TAG(MATMUL, TRANSPOSE_A, FLAG),
    TAG(MATMUL, TRANSPOSE_B, FLAG),
    TAG(MATMUL, ACTIVATION_TYPE, ACTIVATION),
    TAG(MAX_POOL, KERNEL_SIZE, INTEGERS),
    TAG(MAX_POOL, STRIDE, INTEGERS),
    TAG(MAX_POOL, PAD_MODE, PAD_MODE),
    TAG(MAX_POOL, PAD, PAD_LIST),
    TAG(MAX_POOL, ACTIVATION_TYPE, ACTIVATION),
    TAG(MAX_POOL, ROUND_MODE, MODE32),
    TAG(MAX_POOL, GLOBAL, FLAG),
    TAG(MUL, ACTIVATION_TYPE, ACTIVATION),
    TAG(ONE_HOT, AXIS, INTEGER),
    TAG(PAD, CONSTANT_VALUE, REAL),
    TAG(PAD, PADDING_MODE, MODE32),
    TAG(POW, SCALE, REAL),
    TAG(POW, SHIFT, REAL),
    TAG(QUANT_DTYPE_CAST, SRC_T, INTEGER),
    TAG(QUANT_DTYPE_CAST, DST_T, INTEGER),
    TAG(QUANT_DTYPE_CAST, AXIS, INTEGER),
    TAG(RANGE, START, INTEGER),
    TAG(RANGE, LIMIT, INTEGER),
    TAG(RANGE, DELTA, INTEGER),
    TAG(REDUCE_ALL, KEEP_DIMS, FLAG),
    TAG(REDUCE_ALL, REDUCE_TO_END, FLAG),
    TAG(REDUCE_ALL, COEFF, REAL),
    TAG(REDUCE_L2, KEEP_DIMS, FLAG),
    TAG(REDUCE_L2, REDUCE_TO_END, FLAG),
    TAG(REDUCE_L2, COEFF, REAL),
    TAG(REDUCE_MAX, KEEP_DIMS, FLAG),
    TAG(REDUCE_MAX, REDUCE_TO_END, FLAG),
    TAG(REDUCE_MAX, COEFF, REAL),
    TAG(REDUCE_MEAN, KEEP_DIMS, FLAG),
    TAG(REDUCE_MEAN, REDUCE_TO_END, FLAG),
    TAG(REDUCE_MEAN, COEFF, REAL),
    TAG(REDUCE_MIN, KEEP_DIMS, FLAG),
    TAG(REDUCE_MIN, REDUCE_TO_END, FLAG),
    TAG(REDUCE_MIN, COEFF, REAL),
    TAG(REDUCE_PROD, KEEP_DIMS, FLAG),
    TAG(REDUCE_PROD, REDUCE_TO_END, FLAG),
    TAG(REDUCE_PROD, COEFF, REAL),
    TAG(REDUCE_SUM, KEEP_DIMS, FLAG),
    TAG(REDUCE_SUM, REDUCE_TO_END, FLAG),
    TAG(REDUCE_SUM, COEFF, REAL),
    TAG(RESIZE_BILINEAR, NEW_HEIGHT, INTEGER),
    TAG(RESIZE_BILINEAR, NEW_WIDTH, INTEGER),
    TAG(RESIZE_BILINEAR, PRESERVE_ASPECT_RATIO, FLAG),
    TAG(RESIZE_BILINEAR, COORDINATE_TRANSFORM_MODE, MODE8),
    TAG(RESIZE_BILINEAR, EXCLUDE_OUTSIDE, INTEGER),
    TAG(SCALE, ACTIVATIONTYPE, ACTIVATION),
    TAG(SCALE, AXIS, INTEGER),
    TAG(SLICE, AXES, INTEGERS),
    TAG(SOFTMAX, AXIS, INTEGER),
    TAG(SPACE_TO_BATCH_ND, BLOCK_SHAPE, INTEGERS),
    TAG(SPACE_TO_BATCH_ND, PADDINGS, INTEGERS),
    TAG(SPACE_TO_DEPTH, BLOCK_SIZE, INTEGER),
    TAG(SPLIT, AXIS, INTEGER),
    TAG(SPLIT, OUTPUT_NUM, INTEGER),
    TAG(SPLIT, SIZE_SPLITS, INTEGERS),
    TAG(SQUEEZE, AXIS, INTEGERS),
    TAG(STACK, AXIS, INTEGER),
    TAG(STRIDED_SLICE, BEGIN_MASK, INTEGER),
    TAG(STRIDED_SLICE, END_MASK, INTEGER),
    TAG(STRIDED_SLICE, ELLIPSIS_MASK, INTEGER),
    TAG(STRIDED_SLICE, NEW_AXIS_MASK, INTEGER),
    TAG(STRIDED_SLICE, SHRINK_AXIS_MASK, INTEGER),
    TAG(SUB, ACTIVATIONTYPE, ACTIVATION),
    TAG(TILE, DIMS, INTEGERS),
    TAG(TOP_K, SORTED, FLAG),
    TAG(TOP_K, AXIS, INTEGER),
    TAG(UNSQUEEZE, AXIS, INTEGER),
    TAG(UNSTACK, AXIS, INTEGER),
};

bool is_tensor_type(OH_NN_TensorType type) { return (unsigned)type < COUNT_OF(TAGS); }

const char *operation_name(OH_NN_OperationType type) { return SIGNATURES[type].name; }

const char *attribute_name(OH_NN_TensorType tag) { return TAGS[tag].name; }

const Tensor *find_attribute(const OH_NNModel *model, const Operation *operation, OH_NN_TensorType tag) {
  for (uint32_t i = 0; i < operation->attribute_count; i++) {
    if (operation->attributes[i].tag == tag) {
      return &model->tensors[operation->attributes[i].tensor];
    }
  }
  return NULL;
}

static OH_NN_ReturnCode check_count(const char *name, const char *role, uint32_t count, Range range) {
  if (count >= range.least && count <= range.most) {
    return OH_NN_SUCCESS;
  }
  if (range.least == range.most) {
    return INVALID("%s takes %" PRIu32 " %s(s), not %" PRIu32, name, range.least, role, count);
  }
  return INVALID("%s takes %" PRIu32 " to %" PRIu32 " %ss, not %" PRIu32, name, range.least, range.most, role,
                 count);
}

static bool is_padding(Kind kind) { return kind == PAD_MODE || kind == PAD_LIST; }

// NNRt takes either kind of padding under either tag, and tells them apart by their length.
static OH_NN_TensorType meant_tag(const Tensor *tensor) {
  const Tag *given = &TAGS[tensor->type];
  if (!is_padding(given->kind)) {
    return tensor->type;
  }
  Kind kind = element_count(&tensor->description.shape) == 1 ? PAD_MODE : PAD_LIST;
  OH_NN_TensorType tag = OH_NN_TENSOR;
  while (TAGS[tag].operation != given->operation || TAGS[tag].kind != kind) {
    tag++;
  }
  return tag;
}

static bool holds(const Tensor *tensor, Kind kind) {
  size_t count = element_count(&tensor->description.shape);
  if (tensor->description.type != KINDS[kind].type || count > MAX_PORTS ||
      (KINDS[kind].count && count != KINDS[kind].count)) {
    return false;
  }
  return !KINDS[kind].choices || *(const uint8_t *)tensor->data < KINDS[kind].choices;
}

// A later attribute replaces an earlier one, but a pad mode always outranks a pad list.
static void put_attribute(Operation *operation, Attribute attribute) {
  Kind kind = TAGS[attribute.tag].kind;
  for (uint32_t i = 0; i < operation->attribute_count; i++) {
    Attribute *other = &operation->attributes[i];
    if (other->tag == attribute.tag || (is_padding(kind) && is_padding(TAGS[other->tag].kind))) {
      if (other->tag == attribute.tag || kind == PAD_MODE) {
        *other = attribute;
      }
      return;
    }
  }
  operation->attributes[operation->attribute_count++] = attribute;
}

static OH_NN_ReturnCode add_attribute(const OH_NNModel *model, Operation *operation, uint32_t index) {
  const Tensor *tensor = &model->tensors[index];
  const char *name = operation_name(operation->type);
  if (TAGS[tensor->type].operation != operation->type) {
    return INVALID("tensor %" PRIu32 " is no attribute of %s; give it one of the types OH_NN_%s_*", index,
                   name, name);
  }
  OH_NN_TensorType tag = meant_tag(tensor);
  if (!tensor->data) {
    return INVALID("tensor %" PRIu32 ", OH_NN_%s_%s, has no data; call OH_NNModel_SetTensorData first", index,
                   name, TAGS[tag].name);
  }
  if (!holds(tensor, TAGS[tag].kind)) {
    return INVALID("tensor %" PRIu32 ", OH_NN_%s_%s, must be %s; it is %s of the shape %s", index, name,
                   TAGS[tag].name, KINDS[TAGS[tag].kind].wanted, type_name(tensor->description.type),
                   shape_text(&tensor->description.shape).text);
  }
  put_attribute(operation, (Attribute){tag, index});
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode check_operation(const OH_NNModel *model, Operation *operation,
                                 const OH_NN_UInt32Array *parameters) {
  OH_NN_OperationType type = operation->type;
  if ((unsigned)type >= COUNT_OF(SIGNATURES) || !SIGNATURES[type].name) {
    return INVALID("%d is no OH_NN_OperationType", (int)type);
  }
  const Signature *signature = &SIGNATURES[type];
  TRY(check_count(signature->name, "input", operation->inputs.size, signature->inputs));
  TRY(check_count(signature->name, "output", operation->outputs.size, signature->outputs));
  if (type == OH_NN_OPS_CONV2D || type == OH_NN_OPS_CONV2D_TRANSPOSE ||
      type == OH_NN_OPS_DEPTHWISE_CONV2D_NATIVE) {
    const tensord_shape *weights = &model->tensors[operation->inputs.data[1]].description.shape;
    if (weights->rank != 4) {
      return INVALID("the weights of %s are [out, height, width, in], not %s", signature->name,
                     shape_text(weights).text);
    }
  }
  uint32_t most = 0;
  for (size_t tag = 0; tag < COUNT_OF(TAGS); tag++) {
    most += TAGS[tag].operation == type;
  }
  if (parameters->size > most) {
    return INVALID("%s has %" PRIu32 " attribute(s), but was given %" PRIu32, signature->name, most,
                   parameters->size);
  }
  for (uint32_t i = 0; i < parameters->size; i++) {
    TRY(add_attribute(model, operation, parameters->data[i]));
  }
  return OH_NN_SUCCESS;
}
