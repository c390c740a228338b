import sys

from benchmarks.nvtabular_comparison.run import main

sys.exit(main())
