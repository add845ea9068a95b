import sys

from xltrain.app import main

if __name__ == "__main__":
    sys.exit(main())
