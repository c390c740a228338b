"""`python -m headrace`, which is the command line."""

from headrace.cli import main

if __name__ == "__main__":
    main()
