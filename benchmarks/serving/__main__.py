import signal
import sys

from benchmarks.serving.schedule import main

signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines are stopped
sys.exit(main())
