"""Lets vLLM load Qwen3.5, whose code imports image processors even for a model with no vision.

Those need torchvision, which the tests' builds of vLLM lack. It needs vLLM's Python.
"""

import sys
from unittest import mock

_IMAGE_PROCESSORS = (
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
)


def install():
    sys.modules.update({f"transformers.models.{n}": mock.MagicMock() for n in _IMAGE_PROCESSORS})
    from vllm.model_executor.models import registry

    # vLLM inspects a model's class in a child process, which would have none of these stand-ins.
    registry._run_in_subprocess = lambda function: function()
