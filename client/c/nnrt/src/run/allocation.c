// The memory behind each OH_NN_Memory. The struct is public and programs copy it, so an allocation is found
// by its address in a list. It can be bound to other executors than its own, so it is counted.

#include <stdatomic.h>
#include <stdlib.h>

#include "run/executor.h"

struct Allocation {
  OH_NN_Memory view;
  tensord_memory *memory;
  const Port *port;  // That it was made for. Only ever compared.
  Allocation *next;
  atomic_size_t references;  // One for the list, and one for each binding.
  atomic_bool destroyed;
};

static Allocation *allocations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

OH_NN_Memory *create_allocation(const OH_NNExecutor *executor, const Port *port, size_t length) {
  tensord_memory *memory;
  if (from_status(tensord_allocate_memory(executor->runtime, length, &memory)) != OH_NN_SUCCESS) {
    return NULL;
  }
  Allocation made = {.view = {tensord_memory_get_info(memory)->data, length},
                     .memory = memory,
                     .port = port,
                     .references = 1};
  Allocation *allocation = duplicate(&made, 1, sizeof made);
  if (!allocation) {
    tensord_memory_close(memory);
    return NULL;
  }
  pthread_mutex_lock(&lock);
  allocation->next = allocations;
  allocations = allocation;
  pthread_mutex_unlock(&lock);
  return &allocation->view;
}

Allocation *find_allocation(const void *data) {
  pthread_mutex_lock(&lock);
  Allocation *allocation = allocations;
  while (allocation && allocation->view.data != data) {
    allocation = allocation->next;
  }
  if (allocation) {
    allocation->references++;
  }
  pthread_mutex_unlock(&lock);
  return allocation;
}

tensord_memory *memory_of(const Allocation *allocation) {
  return allocation->destroyed ? NULL : allocation->memory;
}

void release_allocation(Allocation *allocation) {
  if (allocation && --allocation->references == 0) {
    tensord_memory_close(allocation->memory);
    free(allocation);
  }
}

bool destroy_allocations(const Port *port, const OH_NN_Memory *memory) {
  Allocation *taken = NULL;
  pthread_mutex_lock(&lock);
  for (Allocation **link = &allocations; *link;) {
    Allocation *allocation = *link;
    if (allocation->port == port && (!memory || memory == &allocation->view)) {
      *link = allocation->next;
      allocation->next = taken;
      taken = allocation;
    } else {
      link = &allocation->next;
    }
  }
  pthread_mutex_unlock(&lock);
  bool any = taken;
  for (Allocation *next; taken; taken = next) {
    next = taken->next;
    taken->destroyed = true;
    release_allocation(taken);
  }
  return any;
}
