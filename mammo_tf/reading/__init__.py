"""Decoding of DICOM and raster files into `Mammogram`. Never imports TensorFlow."""
