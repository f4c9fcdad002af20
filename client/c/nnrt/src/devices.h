// The process's one connection to the daemon, and the devices behind it. Any thread may call these.
#pragma once

#include "failure.h"

// Each object that lives in the daemon holds the connection, which closes with the last of them.
OH_NN_ReturnCode hold_connection(tensord_runtime **runtime);
void release_connection(void);

typedef struct Device {
  size_t id;
  OH_NN_DeviceType type;
  const char *name;  // Lasts as long as the process.
} Device;

// OH_NN_FAILED if there is no such device.
OH_NN_ReturnCode find_device(size_t id, Device *device);

// The device to name in a request, where "auto" leaves the choice to the daemon or to an exported model.
bool is_auto(const Device *device);
