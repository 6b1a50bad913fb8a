import sys

from kernel_routes.cli import main

sys.exit(main())
