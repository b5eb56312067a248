"""TensorFlow's RMSProp, accumulator and sum ops as pure functions."""
