# The engine that runs quantized models.
