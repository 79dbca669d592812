"""The CUDA back end. It needs NVIDIA's driver, NVRTC and cuBLAS, and reaches all three through ctypes."""
