// A result or an event, read from a camera's message into what the application gets.
#ifndef TENSORD_CAMERAS_ITEM_H
#define TENSORD_CAMERAS_ITEM_H

#include "memory.h"

typedef struct Item {
  union {  // First, so that the application's pointer is to the whole.
    tensord_result result;
    tensord_event event;
  };
  tensord_frame frame;  // A result's.
  size_t frame_nbytes;
  tensord_memory *memory;
  json_t *message;       // Owns the strings. Nothing else refers to it, since items pass between threads.
  struct Block *blocks;  // They own the arrays.

  // For the subscription in which it waits.
  struct Item *next;
  uint64_t arrival;

  char camera[];
} Item;

// These take the reference to `message`. They give NULL for a message that makes no sense, or if memory runs
// out.
Item *item_of_result(const char *camera, json_t *message);
Item *item_of_event(const char *camera, json_t *message, int jpeg_fd);
Item *item_of_presence(const char *camera, bool online, double time);

// Takes the reference to `memory`.
void item_attach_frame(Item *item, tensord_memory *memory);

void item_close(Item *item);

#endif
