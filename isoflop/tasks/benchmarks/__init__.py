"""The benchmarks of the papers, from their publishers' files or from TensorFlow Datasets."""
