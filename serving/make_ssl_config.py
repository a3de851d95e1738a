"""Write the file for TensorFlow Serving's --ssl_config_file, which holds the PEM text itself.

Usage: python serving/make_ssl_config.py OUT CERT.pem KEY.pem [CLIENT_CA.pem]
With CLIENT_CA.pem, the server requires a client certificate signed by that CA.
"""

import json
import os
import sys
from pathlib import Path

if len(sys.argv) not in (4, 5):
    sys.exit(__doc__)
output_path, *paths = map(Path, sys.argv[1:])
names = ("server_cert", "server_key", "custom_ca")
lines = [f"{name}: {json.dumps(path.read_text())}" for name, path in zip(names, paths, strict=False)]
if output_path.exists() and not output_path.read_bytes().startswith(b'server_cert: "'):
    sys.exit(f"{output_path} exists, and this script did not write it. Choose another name.")
os.umask(0o027)  # the file contains the private key; the container reads it through the group
output_path.unlink(missing_ok=True)
output_path.write_text("\n".join([*lines, f"client_verify: {json.dumps(len(paths) == 3)}", ""]))
