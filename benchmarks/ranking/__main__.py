import sys

from benchmarks.ranking.run import main

if __name__ == "__main__":
    sys.exit(main())
