import sys

from gpumond.cli.main import main

sys.exit(main())
