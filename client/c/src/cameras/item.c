#include "cameras/item.h"

#include <string.h>
#include <sys/stat.h>

#include "cameras/layout.h"
#include "error.h"

enum { MAX_MASK_PIXELS = 1 << 28, MAX_JPEG_BYTES = 1 << 28 };

typedef struct Block {
  struct Block *next;
  max_align_t data[];
} Block;

static const char *const EVENT_KINDS[] = {
    [0] = "unknown",
    [TENSORD_EVENT_ONLINE] = "online",
    [TENSORD_EVENT_OFFLINE] = "offline",
    [TENSORD_EVENT_APPEARED] = "appeared",
    [TENSORD_EVENT_VANISHED] = "vanished",
    [TENSORD_EVENT_ENTERED] = "entered",
    [TENSORD_EVENT_EXITED] = "exited",
    [TENSORD_EVENT_CROSSED] = "crossed",
};

const char *tensord_event_kind_name(tensord_event_kind kind) {
  return EVENT_KINDS[(size_t)kind < COUNT_OF(EVENT_KINDS) ? kind : 0];
}

// Zeroed, and freed with the item.
static void *allocate(Item *item, size_t count, size_t size) {
  Block *block = calloc(1, sizeof *block + count * size);
  if (!block) return NULL;
  block->next = item->blocks;
  item->blocks = block;
  return block->data;
}

static Item *new_item(const char *camera, json_t *message) {
  json_auto_t *taken = message;
  Item *item = calloc(1, sizeof *item + strlen(camera) + 1);
  if (!item) return NULL;
  strcpy(item->camera, camera);
  item->message = json_incref(taken);
  return item;
}

void item_close(Item *item) {
  if (!item) return;
  while (item->blocks) {
    Block *block = item->blocks;
    item->blocks = block->next;
    free(block);
  }
  tensord_memory_close(item->memory);
  json_decref(item->message);
  free(item);
}

static Item *unless_failed(Item *item, bool is_whole) {
  if (!is_whole) item_close(item);
  return is_whole ? item : NULL;
}

// In what follows, an array that is absent or null is an empty one.

static bool read_classes(Item *item, json_t *records, size_t *count, const tensord_classification **classes) {
  tensord_classification *made = allocate(item, *count = json_array_size(records), sizeof *made);
  for (size_t rank = 0; made && rank < *count; rank++) {
    int index;
    double score;
    if (json_unpack(json_array_get(records, rank), "{s:i, s:s, s:F}", "index", &index, "label",
                    &made[rank].label, "score", &score)) {
      return false;
    }
    made[rank].index = (uint32_t)index;
    made[rank].score = (float)score;
  }
  return (*classes = made);
}

static bool read_zones(Item *item, json_t *names, tensord_object *object) {
  const char **made = allocate(item, object->zone_count = json_array_size(names), sizeof *made);
  for (size_t nth = 0; made && nth < object->zone_count; nth++) {
    if (!(made[nth] = json_string_value(json_array_get(names, nth)))) return false;
  }
  return (object->zones = made);
}

static bool read_keypoints(Item *item, json_t *points, tensord_object *object) {
  tensord_keypoint *made = allocate(item, object->keypoint_count = json_array_size(points), sizeof *made);
  for (size_t nth = 0; made && nth < object->keypoint_count; nth++) {
    double x, y, score;
    if (json_unpack(json_array_get(points, nth), "[F, F, F]", &x, &y, &score)) return false;
    made[nth] = (tensord_keypoint){(float)x, (float)y, (float)score};
  }
  return (object->keypoints = made);
}

// `runs` are the lengths of the stretches of pixels outside the object, inside, outside, and so on.
static bool read_mask(Item *item, json_t *runs, tensord_object *object) {
  if (!json_array_size(runs)) return true;
  tensord_box box = object->detection.box;
  int64_t width = (int64_t)box.x1 - box.x0, height = (int64_t)box.y1 - box.y0;
  if (width < 1 || height < 1 || width > MAX_MASK_PIXELS / height) return false;
  int64_t area = width * height, filled = 0;
  uint8_t *mask = allocate(item, (size_t)area, 1);
  for (size_t nth = 0; mask && nth < json_array_size(runs); nth++) {
    json_int_t length = json_integer_value(json_array_get(runs, nth));
    if (length < 0 || length > area - filled) return false;
    memset(mask + filled, nth % 2, (size_t)length);
    filled += length;
  }
  object->mask = mask;
  return filled == area;
}

static const tensord_object *read_object(Item *item, json_t *record) {
  tensord_object *object = allocate(item, 1, sizeof *object);
  if (!object) return NULL;
  tensord_detection *found = &object->detection;
  int index;
  double score;
  json_int_t track;
  if (json_unpack(record, "{s:i, s:s, s:F, s:[i, i, i, i], s:I}", "index", &index, "label", &found->label,
                  "score", &score, "box", &found->box.x0, &found->box.y0, &found->box.x1, &found->box.y1,
                  "track", &track)) {
    return NULL;
  }
  found->index = (uint32_t)index;
  found->score = (float)score;
  object->track = (uint64_t)track;
  bool is_whole =
      read_zones(item, json_object_get(record, "zones"), object) &&
      read_classes(item, json_object_get(record, "classes"), &object->class_count, &object->classes) &&
      read_keypoints(item, json_object_get(record, "keypoints"), object) &&
      read_mask(item, json_object_get(record, "mask"), object);
  return is_whole ? object : NULL;
}

static bool read_objects(Item *item, json_t *records) {
  size_t count = item->result.object_count = json_array_size(records);
  const tensord_object **made = allocate(item, count, sizeof *made);
  for (size_t nth = 0; made && nth < count; nth++) {
    if (!(made[nth] = read_object(item, json_array_get(records, nth)))) return false;
  }
  return (item->result.objects = made);
}

static bool read_result(Item *item) {
  tensord_result *result = &item->result;
  json_int_t sequence;
  json_t *layout;
  if (json_unpack(item->message, "{s:I, s:F, s:F, s:o}", "sequence", &sequence, "time", &result->time,
                  "captured", &result->captured, "layout", &layout)) {
    return false;
  }
  result->camera = item->camera;
  result->sequence = (uint64_t)sequence;
  result->still = json_is_true(json_object_get(item->message, "still"));
  result->frame = &item->frame;
  return frame_from_json(layout, &item->frame, &item->frame_nbytes) &&
         read_objects(item, json_object_get(item->message, "detections")) &&
         read_classes(item, json_object_get(item->message, "classes"), &result->class_count,
                      &result->classes);
}

Item *item_of_result(const char *camera, json_t *message) {
  Item *item = new_item(camera, message);
  return unless_failed(item, item && read_result(item));
}

void item_attach_frame(Item *item, tensord_memory *memory) {
  item->result.memory = item->memory = memory;
  item->result.pixels = memory->info.data;
}

// A copy, so that a thousand events that wait hold no descriptors and no mappings.
static bool read_jpeg(Item *item, int fd) {
  struct stat file;
  if (fstat(fd, &file) || file.st_size > MAX_JPEG_BYTES) return false;
  uint8_t *jpeg = allocate(item, item->event.jpeg_nbytes = (size_t)file.st_size, 1);
  item->event.jpeg = jpeg;
  return jpeg && pread(fd, jpeg, item->event.jpeg_nbytes, 0) == file.st_size;
}

static const char *text_or_empty(json_t *record, const char *key) {
  const char *text = json_string_value(json_object_get(record, key));
  return text ? text : "";
}

static bool read_event(Item *item, int jpeg_fd) {
  tensord_event *event = &item->event;
  const char *kind;
  json_t *detection;
  if (json_unpack(item->message, "{s:s, s:F, s:o}", "kind", &kind, "time", &event->time, "detection",
                  &detection)) {
    return false;
  }
  for (size_t number = 1; number < COUNT_OF(EVENT_KINDS); number++) {
    if (!strcmp(kind, EVENT_KINDS[number])) event->kind = (tensord_event_kind)number;
  }
  event->camera = item->camera;
  event->name = text_or_empty(item->message, "name");
  event->direction = text_or_empty(item->message, "direction");
  event->object = read_object(item, detection);
  return event->kind && event->object && (jpeg_fd < 0 || read_jpeg(item, jpeg_fd));
}

Item *item_of_event(const char *camera, json_t *message, int jpeg_fd) {
  Item *item = new_item(camera, message);
  return unless_failed(item, item && read_event(item, jpeg_fd));
}

Item *item_of_presence(const char *camera, bool online, double time) {
  Item *item = new_item(camera, NULL);
  if (!item) return NULL;
  item->event = (tensord_event){
      .camera = item->camera,
      .kind = online ? TENSORD_EVENT_ONLINE : TENSORD_EVENT_OFFLINE,
      .time = time,
      .name = "",
      .direction = "",
  };
  return item;
}

void tensord_result_close(const tensord_result *result) { item_close((Item *)result); }

void tensord_event_close(const tensord_event *event) { item_close((Item *)event); }
