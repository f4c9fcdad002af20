# The pass from a camera frame to a model's input.
