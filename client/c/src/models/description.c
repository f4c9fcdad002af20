#include "models/description.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "tensor.h"

struct Block {
  struct Block *next;
  max_align_t data[];
};

// Zeroed, and freed with the description. `count` is that of a JSON array, so the product cannot overflow.
static void *reserve(Description *description, size_t count, size_t size) {
  struct Block *block = calloc(1, sizeof *block + count * size);
  if (!block) {
    description->out_of_memory = true;
    return NULL;
  }
  block->next = description->blocks;
  description->blocks = block;
  return block->data;
}

// In these two, a list that is null or absent is empty.

static bool read_numbers(Description *description, const json_t *list, const double **numbers,
                         size_t *count) {
  double *values = reserve(description, *count = json_array_size(list), sizeof *values);
  for (size_t index = 0; values && index < *count; index++) {
    if (!json_is_number(json_array_get(list, index))) return false;
    values[index] = json_number_value(json_array_get(list, index));
  }
  return (*numbers = values);
}

static bool read_strings(Description *description, const json_t *list, const char *const **strings,
                         size_t *count) {
  const char **values = reserve(description, *count = json_array_size(list), sizeof *values);
  for (size_t index = 0; values && index < *count; index++) {
    if (!(values[index] = json_string_value(json_array_get(list, index)))) return false;
  }
  return (*strings = values);
}

static const char *string_at(const json_t *record, const char *key, const char *fallback) {
  const char *text = json_string_value(json_object_get(record, key));
  return text ? text : fallback;
}

static const tensord_quantization *read_quantization(Description *description, const json_t *record) {
  const json_t *points = json_object_get(record, "zero_points");
  tensord_quantization *quantization = reserve(description, 1, sizeof *quantization);
  int64_t *zero_points = reserve(description, json_array_size(points), sizeof *zero_points);
  if (!quantization || !zero_points ||
      !read_numbers(description, json_object_get(record, "scales"), &quantization->scales,
                    &quantization->count) ||
      !quantization->count || quantization->count != json_array_size(points)) {
    return NULL;
  }
  for (size_t index = 0; index < quantization->count; index++) {
    if (!json_is_integer(json_array_get(points, index)) || quantization->scales[index] <= 0) return NULL;
    zero_points[index] = json_integer_value(json_array_get(points, index));
  }
  quantization->zero_points = zero_points;
  quantization->num_bits = (uint32_t)json_integer_value(json_object_get(record, "num_bits"));
  quantization->axis = (int32_t)json_integer_value(json_object_get(record, "axis"));
  return quantization;
}

static const tensord_port *read_port(Description *description, const json_t *record) {
  tensord_port *port = reserve(description, 1, sizeof *port);
  if (!port) return NULL;
  port->name = string_at(record, "name", NULL);
  port->dtype = dtype_from_name(string_at(record, "dtype", ""));
  port->any_rank = json_is_true(json_object_get(record, "any_rank"));
  port->zero_copy = json_is_true(json_object_get(record, "zero_copy"));
  const json_t *quantization = json_object_get(record, "quantization");
  if (json_is_object(quantization) && !(port->quantization = read_quantization(description, quantization))) {
    return NULL;
  }
  bool sound = port->name && port->dtype && shape_from_json(json_object_get(record, "shape"), &port->shape) &&
               shape_from_json(json_object_get(record, "default_shape"), &port->default_shape) &&
               !shape_is_dynamic(&port->default_shape);
  return sound ? port : NULL;
}

static bool read_ports(Description *description, const json_t *list, const tensord_port *const **ports,
                       size_t *count) {
  if (!json_is_array(list) || (*count = json_array_size(list)) > MAX_PORTS) return false;
  const tensord_port **each = reserve(description, *count, sizeof *each);
  for (size_t index = 0; each && index < *count; index++) {
    if (!(each[index] = read_port(description, json_array_get(list, index)))) return false;
  }
  return (*ports = each);
}

static const tensord_signature *read_signature(Description *description, const json_t *record) {
  tensord_signature *made = reserve(description, 1, sizeof *made);
  if (!made) return NULL;
  made->name = string_at(record, "name", "");
  bool sound =
      read_ports(description, json_object_get(record, "inputs"), &made->inputs, &made->input_count) &&
      read_ports(description, json_object_get(record, "outputs"), &made->outputs, &made->output_count);
  const json_t *optional = json_object_get(record, "optional_inputs");
  if (sound && optional) {
    sound = read_ports(description, optional, &made->optional_inputs, &made->optional_input_count);
  }
  return sound ? made : NULL;
}

static uint32_t count_at(const json_t *record, const char *key) {
  return (uint32_t)json_integer_value(json_object_get(record, key));
}

static vision_answer answer_at(const json_t *record, const char *key) {
  const json_t *value = json_object_get(record, key);
  return json_is_true(value) ? VISION_YES : json_is_false(value) ? VISION_NO : VISION_OPEN;
}

// A later daemon may name a decoder or a task that this library lacks. The outputs then speak for themselves.
static Head read_head(const json_t *record) {
  vision_head head = {
      .class_count = count_at(record, "class_count"),
      .keypoint_count = count_at(record, "keypoint_count"),
      .keypoint_fields = count_at(record, "keypoint_fields"),
      .score_step = json_number_value(json_object_get(record, "score_step")),
      .logits = answer_at(record, "logits"),
      .background = answer_at(record, "background"),
      .in_pixels = answer_at(record, "in_pixels"),
      .keypoints_in_pixels = answer_at(record, "keypoints_in_pixels"),
      .swapped = answer_at(record, "swapped"),
      .decoded = answer_at(record, "decoded"),
  };
  for (vision_decoder decoder = 0; vision_decoder_name(decoder); decoder++) {
    if (!strcmp(vision_decoder_name(decoder), string_at(record, "decoder", ""))) head.decoder = decoder;
  }
  for (vision_task task = 0; vision_task_name(task); task++) {
    if (!strcmp(vision_task_name(task), string_at(record, "task", ""))) head.task = task;
  }
  return (Head){head, string_at(record, "refusal", ""), string_at(record, "label_fault", ""),
                json_is_integer(json_object_get(record, "size_input"))};
}

static bool read_meaning(Description *description, const json_t *metadata, const json_t *head) {
  tensord_model_info *info = &description->info;
  description->head = read_head(head);
  info->task = string_at(metadata, "task", "");
  info->decoder = string_at(metadata, "decoder", "");
  info->fit = string_at(metadata, "fit", "");
  info->pad = count_at(metadata, "pad");
  info->takes_size = description->head.takes_size;
  info->picture_input = description->head.takes_size && !count_at(head, "size_input");
  const json_t *shape = json_object_get(metadata, "input_shape");
  if (json_is_array(shape) && !shape_from_json(shape, &info->input_shape)) return false;
  if (description->head.takes_size && info->signatures[0]->input_count != 2) return false;

  if ((info->keypoint_count = description->head.settled.keypoint_count) > VISION_MAX_KEYPOINTS) return false;
  const char **names = reserve(description, info->keypoint_count, sizeof *names);
  for (size_t index = 0; names && index < info->keypoint_count; index++) {
    const char *name = json_string_value(json_array_get(json_object_get(metadata, "keypoint_names"), index));
    names[index] = name ? name : "";
  }
  return (info->keypoint_names = names);
}

static bool read_model(Description *description, const json_t *record) {
  tensord_model_info *info = &description->info;
  const json_t *list = json_object_get(record, "signatures"), *metadata = json_object_get(record, "metadata");
  info->signature_count = json_array_size(list);
  const tensord_signature **signatures = reserve(description, info->signature_count, sizeof *signatures);
  for (size_t index = 0; signatures && index < info->signature_count; index++) {
    if (!(signatures[index] = read_signature(description, json_array_get(list, index)))) return false;
  }
  info->signatures = signatures;
  info->device = string_at(json_object_get(record, "config"), "device", NULL);
  info->backend = string_at(record, "backend", "");
  info->channel_order = string_at(metadata, "channel_order", "");
  info->weight_bytes = (uint64_t)json_integer_value(json_object_get(record, "weight_bytes"));
  info->stateful = json_is_true(json_object_get(record, "stateful"));
  return signatures && info->signature_count && info->device &&
         json_is_array(json_object_get(record, "parts")) &&
         read_meaning(description, metadata, json_object_get(record, "head")) &&
         read_strings(description, json_object_get(record, "warnings"), &info->warnings,
                      &info->warning_count) &&
         read_strings(description, json_object_get(metadata, "labels"), &info->labels, &info->label_count) &&
         read_numbers(description, json_object_get(metadata, "mean"), &info->mean, &info->mean_count) &&
         read_numbers(description, json_object_get(metadata, "scale"), &info->scale, &info->scale_count);
}

tensord_status description_read(Description *description, json_t *compiled) {
  description->compiled = json_incref(compiled);
  if (read_model(description, compiled)) return TENSORD_OK;
  return description->out_of_memory ? FAIL_NO_MEMORY() : FAIL_MALFORMED("description of the model");
}

void description_clear(Description *description) {
  for (struct Block *block = description->blocks, *next; block; block = next) {
    next = block->next;
    free(block);
  }
  json_decref(description->compiled);
  *description = (Description){0};
}

static bool same_quantization(const tensord_quantization *first, const tensord_quantization *second) {
  if (!first || !second) return first == second;
  return first->count == second->count && first->num_bits == second->num_bits &&
         first->axis == second->axis &&
         !memcmp(first->scales, second->scales, first->count * sizeof *first->scales) &&
         !memcmp(first->zero_points, second->zero_points, first->count * sizeof *first->zero_points);
}

static bool same_port(const tensord_port *first, const tensord_port *second) {
  return !strcmp(first->name, second->name) && first->dtype == second->dtype &&
         shape_equal(&first->shape, &second->shape) && first->any_rank == second->any_rank &&
         same_quantization(first->quantization, second->quantization);
}

static bool same_signature(const tensord_signature *first, const tensord_signature *second) {
  bool same = !strcmp(first->name, second->name) && first->input_count == second->input_count &&
              first->output_count == second->output_count &&
              first->optional_input_count == second->optional_input_count;
  for (size_t index = 0; same && index < first->optional_input_count; index++) {
    same = same_port(first->optional_inputs[index], second->optional_inputs[index]);
  }
  for (size_t index = 0; same && index < first->input_count; index++) {
    same = same_port(first->inputs[index], second->inputs[index]) &&
           shape_equal(&first->inputs[index]->default_shape, &second->inputs[index]->default_shape);
  }
  for (size_t index = 0; same && index < first->output_count; index++) {
    same = same_port(first->outputs[index], second->outputs[index]);
  }
  return same;
}

bool description_same_ports(const tensord_model_info *first, const tensord_model_info *second) {
  bool same = first->stateful == second->stateful && first->signature_count == second->signature_count;
  for (size_t index = 0; same && index < first->signature_count; index++) {
    same = same_signature(first->signatures[index], second->signatures[index]);
  }
  return same;
}

static tensord_status find_port(const tensord_port *const *ports, size_t count, const char *side,
                                const char *name, size_t *index) {
  for (size_t each = 0; each < count; each++) {
    if (!strcmp(ports[each]->name, name)) {
      *index = each;
      return TENSORD_OK;
    }
  }
  error_record("the model has no %s named '%s'; %s", side, name, count ? "choose from" : "there are none");
  for (size_t each = 0; each < count; each++) {
    error_record("%s%s '%s'", tensord_last_error(), each ? "," : "", ports[each]->name);
  }
  return TENSORD_NOT_FOUND;
}

tensord_status tensord_find_input(const tensord_signature *signature, const char *name, size_t *index) {
  REQUIRE(signature);
  REQUIRE(name);
  REQUIRE(index);
  return find_port(signature->inputs, signature->input_count, "input", name, index);
}

tensord_status find_optional_input(const tensord_signature *signature, const char *name, size_t *index) {
  return find_port(signature->optional_inputs, signature->optional_input_count, "optional input", name,
                   index);
}

tensord_status tensord_find_output(const tensord_signature *signature, const char *name, size_t *index) {
  REQUIRE(signature);
  REQUIRE(name);
  REQUIRE(index);
  return find_port(signature->outputs, signature->output_count, "output", name, index);
}
