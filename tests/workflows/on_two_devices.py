"""Train on two logical CPU devices instead of GPUs, and print the replica count, dtypes and batch sizes."""

import sys
from pathlib import Path

import mammo_tf
from mammo_tf.classifiers.mil import fine_tuned_network, fitting
from mammo_tf.framework import tf
from mammo_tf.runs import blessing
from mammo_tf.training import fine_tuning, loop
from support import QUICK_SETTINGS

[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
fine_tuning.list_gpus = lambda: tf.config.list_logical_devices("CPU")
train_epoch, losses, batch_sizes = loop.Trainer._train_epoch, fine_tuned_network._compute_losses, []


def record_batch_size(targets, outputs):
    tf.numpy_function(batch_sizes.append, [tf.shape(targets)[0]], [])
    return losses(targets, outputs)


def train_and_log_epoch(trainer, *arguments):
    curves = train_epoch(trainer, *arguments)
    if batch_sizes:
        dtype = trainer.model.get_layer("conv1").compute_dtype
        print(trainer.strategy.num_replicas_in_sync, dtype, max(batch_sizes), min(batch_sizes) > 0)
    return curves


loop.Trainer._train_epoch, fine_tuned_network._compute_losses = train_and_log_epoch, record_batch_size
blessing._verify_export = lambda *_: None
# Of 9 validation images in batches of 4, the last batch has none for the second device.
validation_part = fitting.draw_validation_rows
fitting.draw_validation_rows = lambda *arguments: validation_part(*arguments)[:9]
data_directory, output_directory = map(Path, sys.argv[1:])
settings = QUICK_SETTINGS | {
    "training.fine_tune": "last-block",
    "training.epochs": 1,
    "training.batch_size": 4,
}
settings["training.validation_share"] = 0.3
run = mammo_tf.train_model(
    data_directory,
    labels=data_directory / "split.csv",
    settings=settings,
    out=output_directory / "run",
    export=output_directory / "model",
)
graph = tf.compat.v1.saved_model.load(
    tf.compat.v1.Session(graph=tf.Graph()), ["serve"], str(run.model)
).graph_def
nodes = [node for function in graph.library.function for node in function.node_def]
print(any(node.op == "Conv2D" and node.attr["T"].type == tf.float16.as_datatype_enum for node in nodes))
