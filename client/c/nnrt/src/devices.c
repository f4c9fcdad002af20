#include "devices.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_DEVICES = 64 };

static const char AUTO[] = "auto";

static struct {
  pthread_mutex_t lock;
  tensord_runtime *runtime;
  size_t holders;
  pid_t process;
} connection = {.lock = PTHREAD_MUTEX_INITIALIZER};

// Every device that was ever listed. It only grows, since callers keep the names.
typedef struct Known {
  struct Known *next;
  Device device;
  char name[];
} Known;
static Known *known;
static pthread_mutex_t known_lock = PTHREAD_MUTEX_INITIALIZER;

OH_NN_ReturnCode hold_connection(tensord_runtime **runtime) {
  pthread_mutex_lock(&connection.lock);
  OH_NN_ReturnCode code = OH_NN_SUCCESS;
  // A child cannot use the connection that it inherited.
  if (!connection.runtime || connection.process != getpid()) {
    code = from_status(tensord_connect(NULL, &connection.runtime));
    connection.process = getpid();
  }
  connection.holders += code == OH_NN_SUCCESS;
  *runtime = connection.runtime;
  pthread_mutex_unlock(&connection.lock);
  return code;
}

void release_connection(void) {
  pthread_mutex_lock(&connection.lock);
  if (--connection.holders == 0) {
    tensord_runtime_close(connection.runtime);
    connection.runtime = NULL;
  }
  pthread_mutex_unlock(&connection.lock);
}

// FNV-1a, in 32 bits so that it is the same on every board, and never 0.
static size_t id_of(const char *name) {
  uint32_t hash = 2166136261u;
  for (; *name; name++) {
    hash = (hash ^ (unsigned char)*name) * 16777619u;
  }
  return hash ? hash : 1;
}

static OH_NN_DeviceType type_of(const char *hardware) {
  if (!strcmp(hardware, "cpu")) {
    return OH_NN_CPU;
  }
  return strcasestr(hardware, "gpu") || strcasestr(hardware, "cuda") ? OH_NN_GPU : OH_NN_ACCELERATOR;
}

// With known_lock held.
static Known *entry_of(size_t id) {
  Known *entry = known;
  while (entry && entry->device.id != id) {
    entry = entry->next;
  }
  return entry;
}

static OH_NN_ReturnCode remember(const char *name, OH_NN_DeviceType type, size_t *id) {
  *id = id_of(name);
  pthread_mutex_lock(&known_lock);
  Known *entry = entry_of(*id);
  if (!entry && (entry = allocate(1, sizeof *entry + strlen(name) + 1))) {
    entry->device = (Device){.id = *id, .name = strcpy(entry->name, name)};
    entry->next = known;
    known = entry;
  }
  if (entry) {
    entry->device.type = type;
  }
  pthread_mutex_unlock(&known_lock);
  return entry ? OH_NN_SUCCESS : OH_NN_MEMORY_ERROR;
}

static bool recall(size_t id, Device *device) {
  pthread_mutex_lock(&known_lock);
  const Known *entry = entry_of(id);
  if (entry) {
    *device = entry->device;
  }
  pthread_mutex_unlock(&known_lock);
  return entry;
}

static OH_NN_ReturnCode remember_all(const tensord_device_list *list, size_t *ids, uint32_t *count) {
  OH_NN_DeviceType auto_type = OH_NN_CPU;
  *count = 1;
  for (size_t i = 0; i < list->count && *count < MAX_DEVICES; i++) {
    const tensord_device *device = list->devices[i];
    if (device->available) {
      OH_NN_DeviceType type = type_of(device->hardware);
      auto_type = type == OH_NN_CPU ? auto_type : OH_NN_OTHERS;
      TRY(remember(device->name, type, &ids[(*count)++]));
    }
  }
  return remember(AUTO, auto_type, &ids[0]);
}

static OH_NN_ReturnCode list_devices(size_t ids[MAX_DEVICES], uint32_t *count) {
  tensord_runtime *runtime;
  TRY(hold_connection(&runtime));
  const tensord_device_list *list;
  OH_NN_ReturnCode code = from_status(tensord_list_devices(runtime, &list));
  if (code == OH_NN_SUCCESS) {
    code = remember_all(list, ids, count);
    tensord_device_list_close(list);
  }
  release_connection();
  return code;
}

static OH_NN_ReturnCode look_up(size_t id, Device *device) {
  if (recall(id, device)) {
    return OH_NN_SUCCESS;
  }
  size_t ids[MAX_DEVICES];
  uint32_t count;
  TRY(list_devices(ids, &count));
  return recall(id, device)
             ? OH_NN_SUCCESS
             : FAIL(OH_NN_FAILED, "no device has the ID %zu; take one from OH_NNDevice_GetAllDevicesID", id);
}

OH_NN_ReturnCode find_device(size_t id, Device *device) {
  // Listing makes the daemon probe every runtime, which most programs never need.
  if (id == 0 || id == id_of(AUTO)) {
    *device = (Device){.id = id_of(AUTO), .type = OH_NN_OTHERS, .name = AUTO};
    return OH_NN_SUCCESS;
  }
  return look_up(id, device);
}

bool is_auto(const Device *device) { return !strcmp(device->name, AUTO); }

OH_NN_ReturnCode OH_NNDevice_GetAllDevicesID(const size_t **allDevicesID, uint32_t *deviceCount) {
  REQUIRE(allDevicesID != NULL && *allDevicesID == NULL && deviceCount != NULL);
  static _Thread_local size_t ids[MAX_DEVICES];
  uint32_t count;
  *deviceCount = 0;
  TRY(list_devices(ids, &count));
  *allDevicesID = ids;
  *deviceCount = count;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNDevice_GetName(size_t deviceID, const char **name) {
  REQUIRE(name != NULL && *name == NULL);
  Device device;
  TRY(find_device(deviceID, &device));
  *name = device.name;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNDevice_GetType(size_t deviceID, OH_NN_DeviceType *deviceType) {
  REQUIRE(deviceType != NULL);
  Device device;
  OH_NN_ReturnCode code = look_up(deviceID ? deviceID : id_of(AUTO), &device);
  if (code == OH_NN_SUCCESS) {
    *deviceType = device.type;
  }
  return code == OH_NN_FAILED ? OH_NN_INVALID_PARAMETER : code;
}
