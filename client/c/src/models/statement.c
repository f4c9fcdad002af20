#include "models/statement.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "error.h"
#include "scoped.h"
#include "vision.h"

// A request has at most 1 MiB.
enum { MAX_LABEL_BYTES = 512 << 10, MAX_SIDECAR_BYTES = 256 << 10, MAX_CHANNELS = 64 };

// Takes the reference to `value`, which is NULL if there was no memory for it.
static tensord_status put(json_t *object, const char *key, json_t *value) {
  return json_object_set_new(object, key, value) ? FAIL_NO_MEMORY() : TENSORD_OK;
}

// `what` is a noun for the messages.
static tensord_status read_text(const char *what, const char *path, size_t limit, json_t **text) {
  // Without O_NONBLOCK, a FIFO in the file's place would keep the caller waiting.
  SCOPED_FD file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat facts;
  if (file < 0 || fstat(file, &facts)) {
    return FAIL(errno == EACCES ? TENSORD_PERMISSION_DENIED : TENSORD_NOT_FOUND, "cannot read the %s %s: %m",
                what, path);
  }
  if (!S_ISREG(facts.st_mode) || (uint64_t)facts.st_size > limit) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "the %s %s must be a regular file of at most %zu KiB", what, path,
                limit >> 10);
  }
  size_t nbytes = (size_t)facts.st_size;
  SCOPED_HEAP char *bytes = malloc(nbytes + 1);
  if (!bytes) return FAIL_NO_MEMORY();
  if (TEMP_FAILURE_RETRY(read(file, bytes, nbytes)) != (ssize_t)nbytes) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "cannot read the whole of the %s %s", what, path);
  }
  if (!memchr(bytes, 0, nbytes) && (*text = json_stringn(bytes, nbytes))) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "the %s %s is not UTF-8 text; save it as UTF-8", what, path);
}

// A file of this name may belong to anything, so one that cannot be read is not the model's.
static tensord_status add_sidecar(json_t *statement, const char *model_path) {
  const char *slash = strrchr(model_path, '/');
  char *made;
  if (asprintf(&made, "%.*smetadata.yaml", slash ? (int)(slash + 1 - model_path) : 0, model_path) < 0) {
    return FAIL_NO_MEMORY();
  }
  SCOPED_HEAP char *path = made;
  json_t *text;
  return read_text("file", path, MAX_SIDECAR_BYTES, &text) ? TENSORD_OK : put(statement, "sidecar", text);
}

static tensord_status add_label_file(json_t *statement, const char *path) {
  json_auto_t *text = NULL;
  TRY(read_text("label file", path, MAX_LABEL_BYTES, &text));
  json_t *name = json_string(path);  // NULL for a path that is not UTF-8.
  return put(statement, "label_file",
             json_pack("{s:o, s:O}", "name", name ? name : json_string(""), "text", text));
}

static tensord_status add_labels(json_t *statement, const char *const *labels, size_t count) {
  json_auto_t *names = json_array();
  size_t nbytes = 0;
  for (size_t index = 0; index < count; index++) {
    if (!labels || !labels[index] || json_array_append_new(names, json_string(labels[index]))) {
      return FAIL(TENSORD_INVALID_ARGUMENT, "label %zu is NULL, or is not UTF-8", index);
    }
    if ((nbytes += strlen(labels[index]) + sizeof "\"\"") > MAX_LABEL_BYTES) {
      return FAIL(TENSORD_INVALID_ARGUMENT, "the labels are over the limit of %d KiB", MAX_LABEL_BYTES >> 10);
    }
  }
  return put(statement, "labels",
             json_pack("{s:s, s:[O]}", "source", "the list of labels", "readings", names));
}

static tensord_status add_numbers(json_t *statement, const char *key, const double *values, size_t count) {
  if (!count) return TENSORD_OK;
  json_auto_t *numbers = json_array();
  for (size_t index = 0; index < count; index++) {
    if (!values || count > MAX_CHANNELS || !isfinite(values[index])) {
      return FAIL(TENSORD_INVALID_ARGUMENT, "%s must be one finite number, or one per channel", key);
    }
    if (json_array_append_new(numbers, json_real(values[index]))) return FAIL_NO_MEMORY();
  }
  return put(statement, key, json_incref(numbers));
}

static const char *order_name(size_t index) { return index == 0 ? "rgb" : index == 1 ? "bgr" : NULL; }
static const char *fit_name(size_t index) { return vision_fit_name((vision_fit)index); }
static const char *decoder_name(size_t index) {
  return VISION_SSD + index < VISION_ROTATED ? vision_decoder_name((vision_decoder)(VISION_SSD + index))
                                             : NULL;
}

static tensord_status add_choice(json_t *statement, const char *key, const char *value,
                                 const char *(*name_of)(size_t)) {
  if (!value) return TENSORD_OK;
  for (size_t index = 0; name_of(index); index++) {
    if (!strcmp(value, name_of(index))) return put(statement, key, json_string(value));
  }
  error_record("%s must be one of", key);
  for (size_t index = 0; name_of(index); index++) {
    error_record("%s%s %s", tensord_last_error(), index ? "," : "", name_of(index));
  }
  return FAIL(TENSORD_INVALID_ARGUMENT, "%s; not '%.80s'", tensord_last_error(), value);
}

tensord_status statement_make(const tensord_metadata *metadata, const char *model_path, json_t **statement) {
  tensord_metadata said;
  TRY(COPY_EXTENSIBLE(tensord_metadata, has_pad, &said, metadata));
  if (said.label_count && said.label_file) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "give labels or a label_file, not both");
  }
  if (said.pad > 255) return FAIL(TENSORD_INVALID_ARGUMENT, "pad must be from 0 to 255, not %u", said.pad);
  if (!(*statement = json_object())) return FAIL_NO_MEMORY();
  if (said.label_count) TRY(add_labels(*statement, said.labels, said.label_count));
  if (said.label_file) TRY(add_label_file(*statement, said.label_file));
  TRY(add_numbers(*statement, "mean", said.mean, said.mean_count));
  TRY(add_numbers(*statement, "scale", said.scale, said.scale_count));
  TRY(add_choice(*statement, "channel_order", said.channel_order, order_name));
  TRY(add_choice(*statement, "fit", said.fit, fit_name));
  TRY(add_choice(*statement, "decoder", said.decoder, decoder_name));
  if (said.has_pad || said.pad) TRY(put(*statement, "pad", json_integer(said.pad)));
  return model_path ? add_sidecar(*statement, model_path) : TENSORD_OK;
}
