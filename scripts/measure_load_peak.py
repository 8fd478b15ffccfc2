#!/usr/bin/env python3
"""`lowvram measure` as a script: python scripts/measure_load_peak.py MODEL [--quantization Q] [--baseline]"""

import sys

from lowvram_init.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["measure", *sys.argv[1:]]))
