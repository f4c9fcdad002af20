"""Raises KeyboardInterrupt at each place that a call passes, one place for each attempt.

A place is an instruction of the client together with the calls that led to it, or the entry of a function of
another package. That is more than a real signal can reach, since Python looks for signals only at some instructions.
"""

import dis
import sys

_UNWINDING = {dis.opmap.get(name) for name in ("PUSH_EXC_INFO", "POP_EXCEPT", "RERAISE", "COPY")}
"""Python does these while it enters or leaves a handler. An exception there would corrupt the interpreter itself."""


def _is_ours(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("tensord", "tensord_shm")


class Interrupter:
    """`unit` is "opcode" or "line"."""

    def __init__(self, unit):
        self.places = set()
        self._unit = unit
        self._fired = False
        # Python drops its own reference when a tracer raises, and may still use the tracer afterwards.
        self._tracer = self._enter

    def attempt(self, action):
        """Call it, and interrupt it at the first new place. Returns the interrupt, or None if no place was new."""
        self._fired = False
        former = sys.gettrace()
        sys._getframe().f_trace_opcodes = (
            True  # Python 3.12 traces opcodes only if this comes before `settrace`.
        )
        sys.settrace(self._tracer)
        try:
            action()
        except KeyboardInterrupt as interrupt:
            return interrupt
        finally:
            sys.settrace(former)
        return KeyboardInterrupt("Python swallowed it, in a finalizer") if self._fired else None

    def _enter(self, frame, _event, _argument):
        callers, caller = [], frame.f_back
        while caller and caller.f_code is not Interrupter.attempt.__code__:
            if _is_ours(caller):
                callers.append((caller.f_code, caller.f_lasti))
            caller = caller.f_back
        path = hash((frame.f_code, *callers))

        def step(frame, event, _argument):
            if event == self._unit and frame.f_code.co_code[frame.f_lasti] not in _UNWINDING:
                self._fire_if_new((path, frame.f_lasti))
            return step

        if _is_ours(frame):
            frame.f_trace = step  # Python 3.13 wants this first.
            frame.f_trace_opcodes = self._unit == "opcode"
            return step
        if callers:
            self._fire_if_new((path, None))
        return None

    def _fire_if_new(self, place):
        if place not in self.places:
            self.places.add(place)
            self._fired = True
            raise KeyboardInterrupt
