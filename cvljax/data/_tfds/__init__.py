"""Reading tensorflow-datasets folders without TensorFlow."""
