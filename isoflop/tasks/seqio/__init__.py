"""All that needs seqio or TensorFlow. It is imported only when used."""
