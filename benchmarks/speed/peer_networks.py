"""DenseNet121 in Keras, in PyTorch and in OpenVINO, each with its performance options enabled."""

import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    SIZE,
    WEIGHTS,
    dispatch_job,
    list_dicom_files,
    make_network_input,
    time_function,
)
from peer_reading import read_with_opencv, read_with_skimage

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"


def _normalise_images(images):
    return (images - IMAGENET_MEAN) / IMAGENET_STD


def _build_keras_densenet(size):
    """Build Keras's DenseNet121 with timm's weights, so that all implementations use the same weights."""
    import keras
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(hf_hub_download(WEIGHTS, "model.safetensors"))
    network = keras.applications.DenseNet121(
        include_top=False, weights=None, input_shape=(*size, 3), pooling="avg"
    )
    names = ["conv0", "norm0"]
    for block, depth in enumerate((6, 12, 24, 16), start=1):
        parts = ("norm1", "conv1", "norm2", "conv2")
        names += [f"denseblock{block}.denselayer{n + 1}.{part}" for n in range(depth) for part in parts]
        names += [f"transition{block}.norm", f"transition{block}.conv"] if block < 4 else ["norm5"]
    for layer, name in zip((layer for layer in network.layers if layer.weights), names, strict=True):
        weight = tensors[f"features.{name}.weight"]
        norm_weights = (
            tensors.get(f"features.{name}.{part}") for part in ("bias", "running_mean", "running_var")
        )
        layer.set_weights([weight.transpose(2, 3, 1, 0)] if weight.ndim == 4 else [weight, *norm_weights])
    return network


def build_timm_densenet(**options):
    import timm
    import torch

    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # as TensorFlow does; on Intel, a step is four times as fast
    return timm.create_model(f"hf_hub:{WEIGHTS}", pretrained=True, **options).to(
        memory_format=torch.channels_last
    )


def _to_channels_last(images):
    import torch

    return torch.from_numpy(images).permute(0, 3, 1, 2)


def run_pytorch_step(_):
    import torch

    model = build_timm_densenet(num_classes=2)
    for weight in model.classifier.parameters():
        torch.nn.init.zeros_(weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-2, 0.9)
    images, targets = (
        _to_channels_last(_normalise_images(make_network_input(8, (224, 224)))),
        torch.arange(8) // 6,
    )

    def train_step():
        loss = torch.nn.functional.cross_entropy(model(images), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    train_step()
    return time_function(train_step)


def run_openvino(_):
    import openvino as ov

    model = build_timm_densenet(features_only=True, out_indices=(3,)).eval()
    images = np.ascontiguousarray(_normalise_images(make_network_input(1, SIZE)).transpose(0, 3, 1, 2))
    converted = ov.convert_model(
        model, example_input=_to_channels_last(images.transpose(0, 2, 3, 1)), input=images.shape
    )
    compiled = ov.compile_model(
        converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    )
    return time_function(lambda: compiled(images)[0][0, :, ::8, ::8].transpose(1, 2, 0), 20)


def _time_keras_export(read_view, directory):
    """Time client-side preprocessing with `read_view`, plus a Keras export on a minimal gRPC server."""
    import grpc
    import keras
    import tensorflow as tf

    model, export = _build_keras_densenet(SIZE), tempfile.mkdtemp(dir=directory.parent)
    pooled = keras.layers.GlobalAveragePooling2D()(model.get_layer("conv4_block24_concat").output)
    keras.Model(model.input, pooled).export(export, verbose=False)
    loaded, server = tf.saved_model.load(export), grpc.server(ThreadPoolExecutor(2))

    def handle_predict(request, _):
        return (
            loaded.serve(_normalise_images(np.frombuffer(request, np.float32).reshape(1, *SIZE, 1)))
            .numpy()
            .tobytes()
        )

    handlers = {"Predict": grpc.unary_unary_rpc_method_handler(handle_predict)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("peer", handlers)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    stub = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]).unary_unary("/peer/Predict")
    paths = list_dicom_files(directory)
    seconds, responses = time_function(
        lambda: [stub(np.float32(read_view(path)).tobytes()) for path in paths]
    )
    server.stop(0)
    return seconds / len(paths), [np.frombuffer(response, np.float32) for response in responses]


run_skimage_keras_export = functools.partial(_time_keras_export, read_with_skimage)
run_opencv_keras_export = functools.partial(_time_keras_export, read_with_opencv)

if __name__ == "__main__":
    dispatch_job(globals())
