"""The cohort: patients, exams, annotations and splits. Never imports TensorFlow."""
