// Holds an operation to the catalog. The daemon checks all this again, and much more, but only at the build,
// and NNRt reports these mistakes from OH_NNModel_AddOperation.

#include <inttypes.h>

#include "model/catalog.h"
#include "model/model.h"

#define OF(type) (1u << OH_NN_##type)

static const struct {
  unsigned types;  // A bit for each OH_NN_DataType that will do.
  uint32_t count;  // 0 for any.
  int choices;     // For an int8 that numbers them from 0, or else 0.
  const char *wanted;
} KINDS[] = {
    [INTEGER] = {OF(INT64), 1, 0, "one int64"},
    [INTEGERS] = {OF(INT64), 0, 0, "int64"},
    [REAL] = {OF(FLOAT32), 1, 0, "one float32"},
    [REALS] = {OF(FLOAT32), 0, 0, "float32"},
    [FLAG] = {OF(BOOL), 1, 0, "one bool"},
    [MODE8] = {OF(INT8), 1, 0, "one int8"},
    [MODE32] = {OF(INT32), 1, 0, "one int32"},
    [AXIS] = {OF(INT32) | OF(INT64), 1, 0, "one int32 or int64"},
    [WIDE_MODE] = {OF(INT8) | OF(INT32), 1, 0, "one int8 or int32"},
    [FILLER] = {OF(FLOAT16) | OF(FLOAT32) | OF(INT32) | OF(INT64), 1, 0,
                "one float16, float32, int32 or int64"},
    [ACTIVATION] = {OF(INT8), 1, 3, "one int8 that holds an OH_NN_FuseType"},
    [PAD_MODE] = {OF(INT8), 1, 2, "one int8, 0 for same or 1 for valid"},
    [PAD_LIST] = {OF(INT64), 4, 0, "four int64: top, bottom, left and right"},
};

bool is_tensor_type(OH_NN_TensorType type) { return (unsigned)type < TAG_COUNT; }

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
  if (!(KINDS[kind].types >> tensor->description.type & 1) || count > MAX_PORTS ||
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
  const char *name = signature_of(operation->type)->name;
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
  const Signature *signature = signature_of(type);
  if (!signature) {
    return INVALID("%d is no OH_NN_OperationType", (int)type);
  }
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
  for (size_t tag = 0; tag < TAG_COUNT; tag++) {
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
