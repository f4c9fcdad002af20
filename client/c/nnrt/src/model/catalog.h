// What each operation takes, in NNRt's terms.
#pragma once

#include "description.h"

typedef struct Range {
  uint32_t least, most;
} Range;

typedef struct Signature {
  const char *name;  // As libtensord spells it.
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
  // For these three, NNRt's header and its code name different types.
  AXIS,
  WIDE_MODE,
  FILLER,
  ACTIVATION,
  PAD_MODE,
  PAD_LIST
} Kind;

typedef struct Tag {
  OH_NN_OperationType operation;
  const char *name;  // Less the operation's prefix.
  Kind kind;
} Tag;

enum { TAG_COUNT = OH_NN_REDUCE_L2_COEFF + 1 };

// By OH_NN_TensorType. OH_NN_TENSOR's belongs to no operation.
extern const Tag TAGS[TAG_COUNT];

// NULL if there is no such operation.
const Signature *signature_of(OH_NN_OperationType type);
