"""Load an export as TensorFlow Serving does, run its warm-up requests, and print its graph's ops."""

import gc
import json
import os
import sys

gc.disable()
sys.modules["keras"] = None  # TensorFlow Serving has no Keras either

import tensorflow as tf  # noqa: E402
from tensorflow_serving.apis import prediction_log_pb2  # noqa: E402

model_directory = sys.argv[1]
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], model_directory)
    feeds, fetches = {}, {}
    warm_up_path = f"{model_directory}/assets.extra/tf_serving_warmup_requests"
    for record in tf.compat.v1.io.tf_record_iterator(warm_up_path):
        request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
        signature = meta_graph.signature_def[request.model_spec.signature_name]
        feeds |= {signature.inputs[key].name: tf.make_ndarray(value) for key, value in request.inputs.items()}
        fetches[request.model_spec.signature_name] = signature.outputs["probabilities"].name
    # One call for all signatures, because each distinct call optimises the graph again.
    sums = {name: float(probabilities.sum()) for name, probabilities in session.run(fetches, feeds).items()}

functions = meta_graph.graph_def.library.function
nodes = [*meta_graph.graph_def.node, *(node for function in functions for node in function.node_def)]
ops = {node.op for node in nodes} - {function.signature.name for function in functions}
report = {
    "sums": sums,
    "ops": sorted(ops),
    "not_core": sorted(op for op in ops if not hasattr(tf.raw_ops, op)),
    "xla": [
        str(part)[:80]
        for part in (*nodes, *functions)
        if "_XlaMustCompile" in part.attr and part.attr["_XlaMustCompile"].b
    ],
    "imported_mammo_tf": "mammo_tf" in sys.modules,
}
print(json.dumps(report), flush=True)
os._exit(0)  # freeing the graph takes seconds
