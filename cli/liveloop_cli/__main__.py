import sys

from liveloop_cli.main import main

sys.exit(main())
