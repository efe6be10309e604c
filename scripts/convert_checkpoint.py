"""Convert, resize, inspect or verify a checkpoint. The same as `tiletune convert`."""

import sys

from tiletune.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
