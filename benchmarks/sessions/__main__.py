import sys

from benchmarks.sessions.run import main

if __name__ == "__main__":
    sys.exit(main())
