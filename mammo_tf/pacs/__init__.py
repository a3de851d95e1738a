"""DICOM results, and the listener that exchanges exams and results with a PACS."""
