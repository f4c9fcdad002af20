#include "control/runtime.h"
#include "error.h"

typedef struct {
  tensord_device_list list;  // First, so that the caller's pointer is to the whole.
  json_t *text;              // Owns the strings.
  const tensord_device **pointers;
  tensord_device devices[];
} DeviceList;

static bool read_device(json_t *record, tensord_device *device) {
  int available;
  *device = (tensord_device){.version = "", .reason = ""};
  if (json_unpack(record, "{s:s, s:s, s:s, s:b, s?s, s?s}", "name", &device->name, "driver", &device->driver,
                  "hardware", &device->hardware, "available", &available, "version", &device->version,
                  "reason", &device->reason)) {
    return false;
  }
  device->available = available;
  return true;
}

tensord_status tensord_list_devices(tensord_runtime *runtime, const tensord_device_list **list) {
  REQUIRE(list);
  *list = NULL;
  REQUIRE(runtime);
  SCOPED_REPLY reply = {0};
  TRY(runtime_request(runtime, json_pack("{s:s}", "type", "ListDevices"), -1, "Devices", &reply));
  json_t *records = json_object_get(reply.body, "devices");
  if (!json_is_array(records)) return FAIL_MALFORMED("list of devices");

  size_t count = json_array_size(records);
  SCOPED_HEAP DeviceList *made = malloc(sizeof *made + count * sizeof *made->devices);
  SCOPED_HEAP const tensord_device **pointers = calloc(count + 1, sizeof *pointers);
  if (!made || !pointers) return FAIL_NO_MEMORY();
  for (size_t index = 0; index < count; index++) {
    if (!read_device(json_array_get(records, index), &made->devices[index])) return FAIL_MALFORMED("device");
    pointers[index] = &made->devices[index];
  }
  made->text = json_incref(records);
  made->pointers = TAKE(pointers);
  made->list = (tensord_device_list){count, made->pointers};
  *list = &TAKE(made)->list;
  return TENSORD_OK;
}

void tensord_device_list_close(const tensord_device_list *list) {
  DeviceList *whole = (DeviceList *)list;
  if (!whole) return;
  json_decref(whole->text);
  free(whole->pointers);
  free(whole);
}
