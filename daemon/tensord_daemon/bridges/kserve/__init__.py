"""The Open Inference Protocol (KServe v2) over HTTP, with the Triton extensions that `tritonclient` uses."""
