"""Write the protocol's descriptors, for grpcurl and for protoc's --descriptor_set_in.

Usage: python serving/write_protoset.py serving.protoset
"""

import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tensorflow_serving.apis import prediction_service_pb2

files = {}


def add_with_dependencies(file):
    for dependency in file.dependencies:
        add_with_dependencies(dependency)
    files[file.name] = file


add_with_dependencies(prediction_service_pb2.DESCRIPTOR)
descriptors = FileDescriptorSet()
for file in files.values():
    file.CopyToProto(descriptors.file.add())
output_path = Path(sys.argv[1])
if output_path.exists() and prediction_service_pb2.DESCRIPTOR.name.encode() not in output_path.read_bytes():
    sys.exit(f"{output_path} exists, and this script did not write it. Choose another name.")
output_path.write_bytes(descriptors.SerializeToString())
