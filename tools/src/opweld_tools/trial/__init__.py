"""`opweld try`: an unchanged program runs on ONNX Runtime, and opweld repeats its requests.

`launch` starts the program with `startup/sitecustomize.py` on its path, and so on that of every worker. That module
calls `shadowing` when a process imports onnxruntime. Each session writes `statistics` to a file; `summary` prints them.
"""
