#include "cameras/list.h"

#include <string.h>

#include "error.h"

typedef struct {
  tensord_camera_list list;  // First, so that the caller's pointer is to the whole.
  json_t *text;              // Owns the strings.
  const tensord_camera **pointers;
  tensord_camera cameras[];
} CameraList;

static uint64_t count_in(json_t *record, const char *key) {
  return (uint64_t)json_integer_value(json_object_get(record, key));
}

static tensord_status read_camera(json_t *record, tensord_camera *camera) {
  *camera = (tensord_camera){
      .width = (uint32_t)count_in(record, "width"),
      .height = (uint32_t)count_in(record, "height"),
      .subscribers = (uint32_t)count_in(record, "subscribers"),
      .pictures = count_in(record, "pictures"),
      .results = count_in(record, "results"),
      .still = count_in(record, "still"),
      .dropped = count_in(record, "dropped"),
      .failed = count_in(record, "failed"),
      .events = count_in(record, "events"),
      .outages = count_in(record, "outages"),
  };
  const char *state;
  json_t *names;
  if (json_unpack(record, "{s:s, s:s, s:s, s:s, s:s, s:s, s:s, s:F, s:o}", "name", &camera->name, "state",
                  &state, "source", &camera->source, "model", &camera->model, "error", &camera->error,
                  "last_error", &camera->last_error, "notice", &camera->notice, "rate", &camera->rate,
                  "keypoint_names", &names)) {
    return FAIL_MALFORMED("camera");
  }
  if (!strcmp(state, "streaming")) camera->state = TENSORD_CAMERA_STREAMING;
  if (!strcmp(state, "ended")) camera->state = TENSORD_CAMERA_ENDED;

  camera->keypoint_name_count = json_array_size(names);
  const char **texts = calloc(camera->keypoint_name_count + 1, sizeof *texts);
  if (!(camera->keypoint_names = texts)) return FAIL_NO_MEMORY();
  for (size_t nth = 0; nth < camera->keypoint_name_count; nth++) {
    if (!(texts[nth] = json_string_value(json_array_get(names, nth)))) return FAIL_MALFORMED("camera");
  }
  return TENSORD_OK;
}

static tensord_status ask_for_cameras(Connection *connection, void *reply) {
  return connection_call(connection, json_pack("{s:s}", "type", "ListCameras"), -1, "Cameras", reply);
}

tensord_status list_cameras(tensord_runtime *runtime, Limit limit, const tensord_camera_list **list) {
  SCOPED_REPLY reply = {0};
  TRY(runtime_call_until(runtime, limit, ask_for_cameras, &reply));
  json_t *records = json_object_get(reply.body, "cameras");
  if (!json_is_array(records)) return FAIL_MALFORMED("list of cameras");

  size_t count = json_array_size(records);
  CameraList *whole = calloc(1, sizeof *whole + count * sizeof *whole->cameras);
  if (!whole) return FAIL_NO_MEMORY();
  SCOPED_CAMERA_LIST *made = &whole->list;
  whole->text = json_incref(records);
  if (!(whole->pointers = calloc(count + 1, sizeof *whole->pointers))) return FAIL_NO_MEMORY();
  whole->list = (tensord_camera_list){count, whole->pointers};
  for (size_t nth = 0; nth < count; nth++) {
    TRY(read_camera(json_array_get(records, nth), &whole->cameras[nth]));
    whole->pointers[nth] = &whole->cameras[nth];
  }
  *list = TAKE(made);
  return TENSORD_OK;
}

tensord_status tensord_list_cameras(tensord_runtime *runtime, const tensord_camera_list **list) {
  REQUIRE(list);
  *list = NULL;
  REQUIRE(runtime);
  return list_cameras(runtime, NO_LIMIT, list);
}

void tensord_camera_list_close(const tensord_camera_list *list) {
  CameraList *whole = (CameraList *)list;
  if (!whole) return;
  for (size_t nth = 0; nth < list->count; nth++) free((void *)whole->cameras[nth].keypoint_names);
  json_decref(whole->text);
  free(whole->pointers);
  free(whole);
}
