"""ONNX graphs: their builders, weights, runtime wrappers and training."""

import os

# onnxruntime's wheels otherwise store a device identifier and send telemetry to Microsoft. The
# library reads this variable when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# httpcore2 2.19 passes huggingface_hub's timeouts to epoll, which raises OverflowError above
# 2**31 milliseconds (24 days). huggingface_hub also reads these variables when it is imported.
_MAX_HUB_TIMEOUT_SECONDS = 2**31 // 1000
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), _MAX_HUB_TIMEOUT_SECONDS))
