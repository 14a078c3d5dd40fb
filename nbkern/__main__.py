import sys

from nbkern.cli import main

sys.exit(main())
