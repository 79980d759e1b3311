"""Between ONNX files and opweld's graph."""
