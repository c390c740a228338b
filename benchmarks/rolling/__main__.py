import sys

from benchmarks.rolling.run import main

if __name__ == "__main__":
    sys.exit(main())
