// A thread that handles frames, and room for one more to wait. The newest frame wins.
#pragma once

#include "frame.h"

typedef struct Mailbox Mailbox;
typedef void (*FrameHandler)(gpointer context, const Frame *frame);

Mailbox *mailbox_new(FrameHandler handle, gpointer context);
// Waits for the frame in hand. One that is still waiting is never handled.
void mailbox_free(Mailbox *mailbox);

// Never blocks. Takes a reference to the buffer, and returns whether that pushed out an older frame.
gboolean mailbox_put(Mailbox *mailbox, const Frame *frame);
// Returns whether a frame was waiting.
gboolean mailbox_clear(Mailbox *mailbox);
// Waits until there is no frame, in hand or waiting.
void mailbox_drain(Mailbox *mailbox);
