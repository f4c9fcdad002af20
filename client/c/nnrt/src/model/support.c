// Which operations of a model a device runs.

#include <stdlib.h>
#include <string.h>

#include "devices.h"
#include "model/model.h"

static OH_NN_ReturnCode ask(tensord_runtime *runtime, const OH_NNModel *model, const char *device,
                            bool *supported) {
  tensord_status status =
      tensord_available_operations(runtime, model->graph, device, supported, model->operation_count);
  if (status == TENSORD_PERMISSION_DENIED) {  // The device takes only the administrator's models.
    memset(supported, 0, model->operation_count * sizeof *supported);
    return OH_NN_SUCCESS;
  }
  return from_status(status);
}

// "auto" chooses among the devices that need no configuration, which have their drivers' names.
static bool is_candidate(const tensord_device *device) {
  return device->available && !strcmp(device->name, device->driver);
}

// Keeps in the model the answer of the candidate that runs the most. `answer` is scratch memory.
static OH_NN_ReturnCode ask_each(tensord_runtime *runtime, OH_NNModel *model, const tensord_device_list *list,
                                 bool *answer) {
  uint32_t count = model->operation_count, most = 0;
  memset(model->supported, 0, count * sizeof *answer);
  for (size_t i = 0; i < list->count && most < count; i++) {
    if (!is_candidate(list->devices[i])) {
      continue;
    }
    TRY(ask(runtime, model, list->devices[i]->name, answer));
    uint32_t runs = 0;
    for (uint32_t operation = 0; operation < count; operation++) {
      runs += answer[operation];
    }
    if (runs > most) {
      most = runs;
      memcpy(model->supported, answer, count * sizeof *answer);
    }
  }
  return OH_NN_SUCCESS;
}

// The daemon answers only for a device that is named, but NNRt's programs ask about the first, which is this.
static OH_NN_ReturnCode ask_auto(tensord_runtime *runtime, OH_NNModel *model) {
  const tensord_device_list *list;
  TRY(from_status(tensord_list_devices(runtime, &list)));
  bool *answer = allocate(model->operation_count, sizeof *answer);
  OH_NN_ReturnCode code = answer ? ask_each(runtime, model, list, answer) : OH_NN_MEMORY_ERROR;
  free(answer);
  tensord_device_list_close(list);
  return code;
}

OH_NN_ReturnCode OH_NNModel_GetAvailableOperations(OH_NNModel *model, size_t deviceID,
                                                   const bool **isSupported, uint32_t *opCount) {
  REQUIRE(model != NULL && isSupported != NULL && *isSupported == NULL && opCount != NULL);
  if (!model->graph) {
    return FORBIDDEN("cannot ask about a model's operations before OH_NNModel_Finish");
  }
  if (!model->supported && !(model->supported = allocate(model->operation_count, sizeof(bool)))) {
    return OH_NN_MEMORY_ERROR;
  }
  Device device;
  TRY(find_device(deviceID, &device));
  tensord_runtime *runtime;
  TRY(hold_connection(&runtime));
  OH_NN_ReturnCode code =
      is_auto(&device) ? ask_auto(runtime, model) : ask(runtime, model, device.name, model->supported);
  release_connection();
  if (code == OH_NN_SUCCESS) {
    *isSupported = model->supported;
    *opCount = model->operation_count;
  }
  return code;
}
