"""asyncio, for a process that speaks only over Unix sockets. Import it before anything else that uses asyncio.

asyncio loads OpenSSL if it can, and does without if it cannot. Whoever else needs `ssl` can still import it.
"""

import sys

_hidden = sys.modules.setdefault("ssl", None) is None  # type: ignore[arg-type]
try:
    import asyncio
finally:
    if _hidden:
        del sys.modules["ssl"]

__all__ = ["asyncio"]
