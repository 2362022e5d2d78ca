"""ONNX Runtime. Its packages are optional, so each module that needs them is imported on use."""
