#include "models/model.h"

#include <string.h>

#include "error.h"
#include "models/files.h"
#include "models/graph.h"
#include "models/statement.h"
#include "tensor.h"

enum { MAX_COUNT_OPTION = 256, MAX_OPTIMIZATION_LEVEL = 3 };

static void model_drop(tensord_model **model) { tensord_model_close(*model); }

// Takes the description and the source from a Compiled.
static tensord_status read_compiled(const tensord_model *model, Reply *reply, Description *description,
                                    int *source) {
  TRY(reply_expect(reply, "Compiled", model->served_name ? 0 : 1));
  if (!model->served_name) *source = take_fd(&reply->fds[0]);
  return description_read(description, reply->body);
}

typedef struct {
  tensord_model *model;
  json_t *request;
  int fd;
  Reply *reply;
} Load;

static tensord_status send_model(Connection *connection, void *context) {
  Load *load = context;
  load->model->generation = connection->generation;
  return connection_call(connection, json_incref(load->request), load->fd, NULL, load->reply);
}

// Takes the reference to `request`, which lacks only the handle. If the daemon asks for further files and
// `needed` is not NULL, that gets their names, and there is no model yet.
static tensord_status load(tensord_runtime *runtime, json_t *request, int fd, json_t **needed,
                           tensord_model **model) {
  json_auto_t *taken = request;
  TRY(runtime_check(runtime));
  SCOPED(model_drop) tensord_model *made = malloc(sizeof *made);
  if (!made) return FAIL_NO_MEMORY();
  *made = (tensord_model){
      .references = 1,
      .runtime = runtime_retain(runtime),
      .served_name = json_incref(json_object_get(taken, "name")),
      .source = -1,
  };
  TRY(runtime_new_handle(runtime, &made->handle));
  if (json_object_set_new(taken, "model", json_integer(made->handle))) return FAIL_NO_MEMORY();
  SCOPED_REPLY reply = {0};
  TRY(runtime_call(runtime, send_model, &(Load){made, taken, fd, &reply}));

  if (reply_is(&reply, "NeedFiles")) {
    json_t *names = json_object_get(reply.body, "names");
    const char *first = json_string_value(json_array_get(names, 0));
    if (!first) return FAIL_MALFORMED("list of files");
    if (!needed) {
      return FAIL(TENSORD_INVALID_MODEL, "the model refers to other files, such as '%s'; pass its path",
                  first);
    }
    *needed = json_incref(names);
    return TENSORD_OK;
  }
  TRY(read_compiled(made, &reply, &made->description, &made->source));
  *model = TAKE(made);
  return TENSORD_OK;
}

// A statement that says nothing is left out.
static json_t *unless_empty(json_t *statement) { return json_object_size(statement) ? statement : NULL; }

static json_t *compile_request(json_t *parts, json_t *config, json_t *statement) {
  return json_pack("{s:s, s:O, s:O, s:O*}", "type", "Compile", "parts", parts, "config", config, "statement",
                   unless_empty(statement));
}

static json_t *open_request(const char *name, json_t *statement) {
  return json_pack("{s:s, s:s, s:O*}", "type", "Open", "name", name, "statement", unless_empty(statement));
}

static json_t *restore_request(const tensord_model *model) {
  const json_t *old = model->description.compiled;
  json_t *statement = json_object_get(old, "statement");
  json_auto_t *request = model->served_name ? open_request(json_string_value(model->served_name), statement)
                                            : compile_request(json_object_get(old, "parts"),
                                                              json_object_get(old, "config"), statement);
  return json_object_set_new(request, "model", json_integer(model->handle)) ? NULL : json_incref(request);
}

static tensord_status check_unchanged(const tensord_model *model, const Description *new) {
  const Description *old = &model->description;
  bool same_meaning = !model->served_name || json_equal(json_object_get(old->compiled, "metadata"),
                                                        json_object_get(new->compiled, "metadata"));
  if (same_meaning && description_same_ports(&old->info, &new->info)) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_STATE,
              "the daemon has restarted with another version of this model; open it again");
}

tensord_status model_restore(Connection *connection, tensord_model *model) {
  if (model->generation == connection->generation) return TENSORD_OK;
  SCOPED_REPLY reply = {0};
  SCOPED(description_clear) Description new = {0};
  SCOPED_FD source = -1;
  TRY(connection_resume(connection, model->handle, restore_request(model), model->source, NULL, &reply));
  tensord_status status = read_compiled(model, &reply, &new, &source);
  if (!status) status = check_unchanged(model, &new);
  if (status) connection_release(connection, model->handle);  // The next try needs the handle.
  TRY(status);
  // Holding the new daemon's copy, and not the old one's, keeps the weights in memory once.
  close_fd(&model->source);
  model->source = take_fd(&source);
  model->generation = connection->generation;
  return TENSORD_OK;
}

static tensord_status restore_and_send(Connection *connection, void *context) {
  Load *call = context;
  TRY(model_restore(connection, call->model));
  return connection_call(connection, json_incref(call->request), -1, NULL, call->reply);
}

tensord_status model_request(tensord_model *model, json_t *request, const char *expected, Reply *reply) {
  json_auto_t *taken = request;
  TRY(runtime_call(model->runtime, restore_and_send, &(Load){model, taken, -1, reply}));
  return reply_expect(reply, expected, 0);
}

static tensord_status add_count(json_t *config, const char *name, uint32_t count) {
  if (count > MAX_COUNT_OPTION) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "%s must be from 1 to %d, not %u", name, MAX_COUNT_OPTION, count);
  }
  return count && json_object_set_new(config, name, json_integer(count)) ? FAIL_NO_MEMORY() : TENSORD_OK;
}

static tensord_status check_compile_mode(const char *mode) {
  static const char *const MODES[] = {"none", "default", "reduce_overhead", "max_autotune"};
  for (size_t index = 0; index < COUNT_OF(MODES); index++) {
    if (!strcmp(mode, MODES[index])) return TENSORD_OK;
  }
  return FAIL(TENSORD_INVALID_ARGUMENT,
              "compile_mode must be one of none, default, reduce_overhead, max_autotune, not '%s'", mode);
}

// Takes the reference to `value`.
static tensord_status add_by_port(json_t *config, const char *option, const char *port, json_t *value) {
  json_auto_t *taken = value;
  if (!port) return FAIL(TENSORD_INVALID_ARGUMENT, "a name in %s is NULL", option);
  TRY(check_text("a port's name", port));
  if (!json_object_get(config, option) && json_object_set_new(config, option, json_object())) {
    return FAIL_NO_MEMORY();
  }
  json_t *by_port = json_object_get(config, option);
  if (json_object_get(by_port, port)) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "%s names '%s' twice", option, port);
  }
  return json_object_set(by_port, port, taken) ? FAIL_NO_MEMORY() : TENSORD_OK;
}

static tensord_status add_shapes_and_state(json_t *config, const tensord_compile_options *options) {
  if (options->shape_count > MAX_PORTS || options->state_count > MAX_PORTS) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "shapes and state each name at most %d ports", MAX_PORTS);
  }
  if (options->shape_count) REQUIRE(options->shapes);
  if (options->state_count) REQUIRE(options->state);
  for (size_t index = 0; index < options->shape_count; index++) {
    const tensord_input_shape *each = &options->shapes[index];
    TRY(shape_check_rank(&each->shape));
    if (shape_is_dynamic(&each->shape)) {
      return FAIL(TENSORD_INVALID_ARGUMENT, "a shape to start from has sizes from 0, not %s",
                  shape_text(&each->shape).text);
    }
    TRY(add_by_port(config, "shapes", each->input, shape_to_json(&each->shape)));
  }
  for (size_t index = 0; index < options->state_count; index++) {
    const tensord_state_pair *pair = &options->state[index];
    REQUIRE(pair->input);
    TRY(check_text("a port's name", pair->input));
    for (size_t earlier = 0; earlier < index; earlier++) {
      if (!strcmp(options->state[earlier].input, pair->input)) {
        return FAIL(TENSORD_INVALID_ARGUMENT, "state gives the input '%s' two outputs", pair->input);
      }
    }
    TRY(add_by_port(config, "state", pair->output, json_string(pair->input)));
  }
  return TENSORD_OK;
}

// `path` is the model's, or NULL. `*config` and `*statement` are the caller's even after a failure.
static tensord_status read_options(const tensord_compile_options *options, const char *path, json_t **config,
                                   json_t **statement) {
  tensord_compile_options chosen;
  TRY(COPY_EXTENSIBLE(tensord_compile_options, mixed_precision, &chosen, options));
  if (chosen.device) TRY(check_text("a device's name", chosen.device));
  if (chosen.compile_mode) TRY(check_compile_mode(chosen.compile_mode));
  if (chosen.optimization_level > MAX_OPTIMIZATION_LEVEL) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "optimization_level must be from 0 to %d, not %u",
                MAX_OPTIMIZATION_LEVEL, chosen.optimization_level);
  }
  TRY(statement_make(chosen.metadata, path, statement));
  bool has_level = chosen.has_optimization_level || chosen.optimization_level;
  *config =
      json_pack("{s:s*, s:s*, s:b, s:b, s:o}", "device", chosen.device, "compile_mode", chosen.compile_mode,
                "pin_memory", chosen.pin_memory, "mixed_precision", chosen.mixed_precision,
                "optimization_level", has_level ? json_integer(chosen.optimization_level) : json_null());
  if (!*config) return FAIL_NO_MEMORY();
  TRY(add_shapes_and_state(*config, &chosen));
  TRY(add_count(*config, "batch_size", chosen.batch_size));
  TRY(add_count(*config, "num_workers", chosen.num_workers));
  return add_count(*config, "threads", chosen.threads);
}

static tensord_status add_companions(json_t *companions, const json_t *names) {
  size_t before = json_object_size(companions);
  for (size_t index = 0; index < json_array_size(names); index++) {
    const json_t *item = json_array_get(names, index);
    const char *name = json_string_value(item);
    if (!name) return FAIL_MALFORMED("list of files");
    if (strlen(name) != json_string_length(item)) {
      return FAIL(TENSORD_PERMISSION_DENIED, "the model refers to a file with a null byte in its name, '%s'",
                  name);
    }
    if (json_object_set_new(companions, name, json_null())) return FAIL_NO_MEMORY();
  }
  if (json_object_size(companions) > before) return TENSORD_OK;
  return FAIL(TENSORD_PROTOCOL, "the driver asks again for files that it was given");
}

tensord_status tensord_compile_file(tensord_runtime *runtime, const char *path,
                                    const tensord_compile_options *options, tensord_model **model) {
  REQUIRE(model);
  *model = NULL;
  REQUIRE(runtime);
  REQUIRE(path);
  json_auto_t *config = NULL, *statement = NULL;
  TRY(read_options(options, path, &config, &statement));
  json_auto_t *companions = json_object();
  for (;;) {
    SCOPED_FILES files = NO_FILES;
    json_auto_t *needed = NULL;
    TRY(files_from_path(&files, runtime, path, companions));
    TRY(load(runtime, compile_request(files.parts, config, statement), files.fd, &needed, model));
    if (*model) return TENSORD_OK;
    TRY(add_companions(companions, needed));
  }
}

tensord_status tensord_compile_bytes(tensord_runtime *runtime, const void *data, size_t nbytes,
                                     const tensord_compile_options *options, tensord_model **model) {
  REQUIRE(model);
  *model = NULL;
  REQUIRE(runtime);
  REQUIRE(data);
  json_auto_t *config = NULL, *statement = NULL;
  TRY(read_options(options, NULL, &config, &statement));
  SCOPED_FILES files = NO_FILES;
  TRY(files_from_chunks(&files, runtime, &(struct iovec){(void *)data, nbytes}, 1));
  return load(runtime, compile_request(files.parts, config, statement), files.fd, NULL, model);
}

tensord_status tensord_compile_graph(tensord_runtime *runtime, const tensord_graph *graph,
                                     const tensord_compile_options *options, tensord_model **model) {
  REQUIRE(model);
  *model = NULL;
  REQUIRE(runtime);
  REQUIRE(graph);
  json_auto_t *config = NULL, *statement = NULL;
  TRY(read_options(options, NULL, &config, &statement));
  SCOPED_FILES files = NO_FILES;
  TRY(graph_serialize(graph, runtime, &files));
  return load(runtime, compile_request(files.parts, config, statement), files.fd, NULL, model);
}

tensord_status tensord_open_model(tensord_runtime *runtime, const char *name, tensord_model **model) {
  REQUIRE(model);
  *model = NULL;
  REQUIRE(runtime);
  REQUIRE(name);
  return tensord_open_model_with_metadata(runtime, name, NULL, model);
}

tensord_status tensord_open_model_with_metadata(tensord_runtime *runtime, const char *name,
                                                const tensord_metadata *metadata, tensord_model **model) {
  REQUIRE(model);
  *model = NULL;
  REQUIRE(runtime);
  REQUIRE(name);
  TRY(check_text("a model's name", name));
  json_auto_t *statement = NULL;
  TRY(statement_make(metadata, NULL, &statement));
  return load(runtime, open_request(name, statement), -1, NULL, model);
}

tensord_status tensord_import_model(tensord_runtime *runtime, const void *blob, size_t nbytes,
                                    const char *device, tensord_model **model) {
  REQUIRE(model);
  *model = NULL;
  REQUIRE(runtime);
  REQUIRE(blob);
  if (device) TRY(check_text("a device's name", device));
  SCOPED_FILES files = NO_FILES;
  TRY(files_from_chunks(&files, runtime, &(struct iovec){(void *)blob, nbytes}, 1));
  return load(runtime, json_pack("{s:s, s:s?}", "type", "ImportModel", "device", device), files.fd, NULL,
              model);
}

tensord_status tensord_model_export(tensord_model *model, void **blob, size_t *nbytes) {
  REQUIRE(blob);
  *blob = NULL;
  REQUIRE(nbytes);
  *nbytes = 0;
  REQUIRE(model);
  SCOPED_REPLY reply = {0};
  TRY(model_request(model, json_pack("{s:s, s:I}", "type", "Export", "model", (json_int_t)model->handle),
                    "Done", &reply));
  TRY(reply_expect(&reply, "Done", 1));
  return read_whole_file(reply.fds[0], blob, nbytes);
}

const tensord_model_info *tensord_model_get_info(const tensord_model *model) {
  return model ? &model->description.info : NULL;
}

void tensord_model_close(tensord_model *model) {
  if (!model || runtime_is_inherited(model->runtime) || --model->references) return;
  runtime_release(model->runtime, model->handle);
  tensord_runtime_close(model->runtime);
  description_clear(&model->description);
  json_decref(model->served_name);
  close_fd(&model->source);
  free(model);
}
