"""Whether a served model's files are open to everybody, which decides whether clients may export it."""

import os
import stat
from pathlib import Path

_ALL_MAY_READ = stat.S_IRUSR | stat.S_IRGRP | stat.S_IROTH
_ALL_MAY_ENTER = stat.S_IXUSR | stat.S_IXGRP | stat.S_IXOTH
_ACL = "system.posix_acl_access"


def everybody_may_read(path: Path) -> bool:
    """A file in a closed folder is private, whatever its own mode says. Links are followed."""
    real = path.resolve()
    return _grants(real, _ALL_MAY_READ) and all(_grants(folder, _ALL_MAY_ENTER) for folder in real.parents)


def _grants(path: Path, rights: int) -> bool:
    try:
        # An access control list can deny somebody what the mode grants.
        return path.stat().st_mode & rights == rights and not _has_acl(path)
    except OSError:
        return False


def _has_acl(path: Path) -> bool:
    try:
        return bool(os.getxattr(path, _ACL))
    except OSError:  # It has none, or its file system knows none.
        return False
