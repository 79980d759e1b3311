"""If, Loop and Scan. Their bodies are optimized and planned like any other graph."""

import opweld_native as native
from opweld import Kernel
from opweld_native import control

KERNELS = [
    Kernel("branch", ("If",), native.standard),
    Kernel("loop", ("Loop",), control.loop),
    Kernel("scan", ("Scan",), control.scan),
]
