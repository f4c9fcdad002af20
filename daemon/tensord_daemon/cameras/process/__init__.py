"""The camera process: a child of the supervisor, and a client of the workers.

A picture goes one way. `playback` or `feeding` makes it a Shot, and `camera` takes the newest to `analysis`, in a
thread of its own. `audience` sends on the result, from the event loop, which does all the talking and never waits.
Pixels are copied into the `ring` only when a model or a subscriber needs them.
"""
