import sys

from benchmarks.predict.run import main

if __name__ == "__main__":
    sys.exit(main())
