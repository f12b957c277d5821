"""`python -m depthwise` is the `depthwise` command."""

from depthwise.cli import main

if __name__ == "__main__":
    main()
