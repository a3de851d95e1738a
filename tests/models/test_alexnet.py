import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from mammo_tf import InputError
from mammo_tf.framework import tf
from mammo_tf.models.networks import build_inference_function, build_network
from models.timm_reference import make_reference_image


@pytest.fixture(scope="module")
def zoo_file(tmp_path_factory):
    """Random weights in the graph of the ONNX model zoo's bvlcalexnet-12."""
    random, nodes, tensors = np.random.default_rng(0), [], []

    def add_node(op, name, *inputs, **attributes):
        nodes.append(
            helper.make_node(op, [nodes[-1].output[0] if nodes else "data_0", *inputs], [name], **attributes)
        )

    def add_layer(op, name, shape, **attributes):
        kernel = random.standard_normal(shape, np.float32) * float(np.sqrt(2 / np.prod(shape[1:])))
        tensors.append(numpy_helper.from_array(kernel, f"{name}_w_0"))
        tensors.append(numpy_helper.from_array(random.standard_normal(shape[0], np.float32), f"{name}_b_0"))
        add_node(op, f"{name}_1", f"{name}_w_0", f"{name}_b_0", **attributes)
        add_node("Softmax" if name == "fc8" else "Relu", f"{name}_2")

    lrn, pool = (
        {"size": 5, "alpha": 1e-4, "beta": 0.75, "bias": 1.0},
        {"kernel_shape": [3, 3], "strides": [2, 2]},
    )
    add_layer("Conv", "conv1", (96, 3, 11, 11), strides=[4, 4])
    add_node("LRN", "norm1", **lrn)
    add_node("MaxPool", "pool1", **pool)
    add_layer("Conv", "conv2", (256, 48, 5, 5), pads=[2] * 4, group=2)
    add_node("LRN", "norm2", **lrn)
    add_node("MaxPool", "pool2", **pool)
    add_layer("Conv", "conv3", (384, 256, 3, 3), pads=[1] * 4)
    add_layer("Conv", "conv4", (384, 192, 3, 3), pads=[1] * 4, group=2)
    add_layer("Conv", "conv5", (256, 192, 3, 3), pads=[1] * 4, group=2)
    add_node("MaxPool", "pool5", pads=[0, 0, 1, 1], **pool)
    tensors.append(numpy_helper.from_array(np.array([1, 9216]), "flat_shape"))
    add_node("Reshape", "flat", "flat_shape")
    for name, shape in (("fc6", (4096, 9216)), ("fc7", (4096, 4096)), ("fc8", (1000, 4096))):
        add_layer("Gemm", name, shape, transB=1)
    value_infos = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in ("data_0", "fc7_2", "fc8_2")
    ]
    graph = helper.make_graph(nodes, "bvlc_alexnet", value_infos[:1], value_infos[1:], tensors)
    path = tmp_path_factory.mktemp("zoo") / "bvlcalexnet-12.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=7), path)
    yield path
    path.unlink()


def test_loaded_weights_give_onnxruntimes_features(zoo_file):
    grey = np.pad(make_reference_image(), ((0, 0), (0, 64)), "reflect")
    caffe_input = 255 * grey[None, None] - np.float32([103.939, 116.779, 123.68])[:, None, None]
    [expected] = onnxruntime.InferenceSession(zoo_file).run(["fc7_2"], {"data_0": caffe_input})
    actual = build_inference_function(build_network("alexnet", (224, 224), zoo_file))(
        tf.constant(grey[None, ..., None])
    )
    assert expected.max() > 10
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_fine_tuning_reinitializes_the_penultimate_layer(zoo_file):
    network = build_network("alexnet", (224, 224), zoo_file, fine_tune="all")
    assert network.get_layer("fc6").bias.numpy().all()
    assert not network.get_layer("fc7").bias.numpy().any()


def test_a_file_of_other_content_is_rejected(png):
    with pytest.raises(InputError, match="in the layout of onnxmodelzoo"):
        build_network("alexnet", (64, 64), png)
