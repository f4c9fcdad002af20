import sys

from tensord_daemon.cli import main

sys.exit(main())
