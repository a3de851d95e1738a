# The public API. lazy_loader reads this file at run time, and type checkers read it too.
from .errors import ImageError as ImageError
from .errors import InputError as InputError
from .errors import MammoError as MammoError
from .inference.predictions import Finding as Finding
from .inference.predictions import Prediction as Prediction
from .inference.predictor import Predictor as Predictor
from .inference.predictor import predict as predict
from .inference.worklist import write_worklist as write_worklist
from .pacs.results import write_dicom_results as write_dicom_results
from .reading.reader import read_mammogram as read_mammogram
from .runs.run_directory import Run as Run
from .serving.tls import Tls as Tls
from .workflows.calibrate import calibrate_model as calibrate_model
from .workflows.compare import compare_runs as compare_runs
from .workflows.evaluate import evaluate_model as evaluate_model
from .workflows.sweep import sweep_settings as sweep_settings
from .workflows.train import train_model as train_model
