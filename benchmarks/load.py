"""Load-test `serve` with concurrent clients, including corrupt, oversized and wrongly shaped requests.

Usage: python benchmarks/load.py MODEL [--seconds 120] [--images PNG_DIRECTORY]
"""

import argparse
import random
import struct
import sys
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import imagecodecs
import numpy as np
from processes import read_memory_mb, run_server

from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.serving import wire
from mammo_tf.serving.protocol import MAX_REQUEST_BYTES

REJECTION_CODES = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
MAX_MEMORY_GROWTH = 1.1


def make_phantom_pngs(count, rows=2000):
    return [
        bytes(imagecodecs.png_encode(make_phantom(n, mass=n % 2, rows=rows).pixels)) for n in range(count)
    ]


def make_png_request(name, images, spacings=(0,)):
    inputs = {"image": images, "pixel_spacing_mm": np.array(spacings, np.float32)}
    return wire.encode_predict_request(name, "serving_default", inputs)


def make_decompression_bomb(side=16_000):
    """Return a valid PNG of half a megabyte that would decode to half a gigabyte."""
    compressor = zlib.compressobj(1)
    rows = b"".join(compressor.compress(bytes(1 + side)) for _ in range(side)) + compressor.flush()
    chunks = [b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0), b"IDAT" + rows, b"IEND"]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def make_invalid_requests(name, png):
    raw = {"pixels": [bytes(999)], "shape": np.int32([[40, 40]]), "pixel_spacing_mm": np.float32([0])}
    return [
        make_png_request(name, [png[: len(png) // 2]]),
        make_png_request(name, [b"not an image"]),
        make_png_request(name, [make_decompression_bomb()]),
        make_png_request(name, [[png]]),
        make_png_request(name, [png], [0, 0]),
        wire.encode_predict_request(name, "raw", raw),
    ]


def create_predict_stub(address):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, options).unary_unary(f"/{wire.SERVICE}/Predict")


def run_load_test(address, name, pngs, *, clients, seconds):
    """Send requests concurrently and count the outcomes. The idle server's outputs are the reference."""
    valid_requests, invalid_requests = (
        [make_png_request(name, [png]) for png in pngs],
        make_invalid_requests(name, pngs[0]),
    )
    oversized = make_png_request(name, [bytes(MAX_REQUEST_BYTES + 1)])
    expected = [
        wire.decode_predict_response(create_predict_stub(address)(request))["probabilities"]
        for request in valid_requests
    ]
    if min(np.diff(np.sort([output[0, -1] for output in expected]))) < 2e-6:
        raise ValueError("Two of pngs score within 2e-6, so swapped responses would go undetected.")
    deadline = time.monotonic() + seconds

    def run_client(client_index):
        stub, counts, generator = create_predict_stub(address), Counter(), random.Random(client_index)
        while time.monotonic() < deadline:
            index = generator.randrange(len(valid_requests)) if generator.random() < 0.6 else None
            invalid_request = (
                oversized
                if client_index == 0 and generator.random() < 0.5
                else generator.choice(invalid_requests)
            )
            try:
                output = wire.decode_predict_response(
                    stub(invalid_request if index is None else valid_requests[index], 120)
                )["probabilities"]
                counts[
                    "right"
                    if index is not None and np.allclose(output, expected[index], 0, 1e-6)
                    else "wrong"
                ] += 1
            except grpc.RpcError as error:
                counts["refused" if index is None and error.code() in REJECTION_CODES else "wrong"] += 1
        return counts

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(run_client, range(clients)), Counter())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--images", type=Path, help="default: phantoms")
    options = parser.parse_args()
    pngs = (
        [path.read_bytes() for path in sorted(options.images.glob("*.png"))[:8]]
        if options.images
        else make_phantom_pngs(8)
    )
    with run_server(options.model) as (server, address):
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets VmHWM
        initial_peak = read_memory_mb(server.pid, "VmHWM")
        try:
            create_predict_stub(address)(make_png_request("mammo", [make_decompression_bomb()]))
        except grpc.RpcError as error:
            growth = read_memory_mb(server.pid, "VmHWM") - initial_peak
            print(f"A 256-megapixel PNG: {error.code().name}; peak memory +{growth:.0f} MB")
        memory, stop_event = [], threading.Event()

        def sample_memory():
            while not stop_event.wait(0.5):
                memory.append(read_memory_mb(server.pid, "VmRSS"))

        threading.Thread(target=sample_memory, daemon=True).start()
        counts = run_load_test(address, "mammo", pngs, clients=16, seconds=options.seconds)
        stop_event.set()
    quarters = [round(float(np.median(part))) for part in np.array_split(memory, 4)]
    print(f"{counts['right']} right, {counts['refused']} refused as they should be, {counts['wrong']} wrong")
    print(f"Memory in each quarter of the time: {quarters} MB, and {max(memory):.0f} MB at most")
    sys.exit(bool(counts["wrong"]) or quarters[3] > MAX_MEMORY_GROWTH * quarters[1])


if __name__ == "__main__":
    main()
