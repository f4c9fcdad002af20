// The daemon's Compiled message, checked and laid out as the structs of tensord.h.
#ifndef TENSORD_MODELS_DESCRIPTION_H
#define TENSORD_MODELS_DESCRIPTION_H

#include <jansson.h>

#include "tensord.h"
#include "vision.h"

// How the first signature's outputs are read.
typedef struct {
  vision_head settled;
  const char *refusal;      // Why they cannot be read as objects, or "".
  const char *label_fault;  // Why the labels do not fit the classes, or "".
  bool takes_size;          // Whether the input that is not the picture takes its width and height.
} Head;

typedef struct {
  tensord_model_info info;
  Head head;
  json_t *compiled;      // Owns the strings.
  struct Block *blocks;  // Own the arrays.
  bool out_of_memory;
} Description;

// Fills a zeroed description, which must be cleared even after a failure.
tensord_status description_read(Description *description, json_t *compiled);
void description_clear(Description *description);

// Whether buffers that were made for the one model suit the other, and mean the same.
bool description_same_ports(const tensord_model_info *first, const tensord_model_info *second);

tensord_status find_optional_input(const tensord_signature *signature, const char *name, size_t *index);

#endif
